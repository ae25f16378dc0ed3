"""Operators from other libraries give eager's results, and are planned like PyTorch's own where they are pure."""

import itertools
import types

import pytest
import torch
import torchvision
from torch import Tensor, nn
from torch.library import custom_op

import lowtide
from lowtide.ir.libraries import Kind, kind_of
from lowtide.measure.allocations import traced
from tests.loops import Loop, assert_trains_as_eager, batches, classifier, mlp, training

aten = torch.ops.aten
CALLS, KEPT, SETTINGS, SCALE = [], [], types.SimpleNamespace(scale=1.0), 1.0


def defined(function, mutates=(), fake=lambda x, *_: torch.empty_like(x)):
    operator = custom_op(f"test_libraries::{function.__name__}", function, mutates_args=mutates)
    if fake and not mutates:
        operator.register_fake(fake)
    return operator


def doubled(x):
    return x * 2


@defined
def square(x: Tensor) -> Tensor:
    return doubled(x @ x.t()) @ x


@defined
def counted(x: Tensor) -> Tensor:
    CALLS.append(None)
    return x * len(CALLS)


@defined
def from_settings(x: Tensor) -> Tensor:
    return x * SETTINGS.scale


@defined
def from_a_global(x: Tensor) -> Tensor:
    return x * SCALE


@defined
def keeping(x: Tensor) -> Tensor:
    KEPT.append(x)
    return x + 1


@defined
def noisy(x: Tensor) -> Tensor:
    return nn.functional.scaled_dot_product_attention(x[None], x[None], x[None], None, 0.5)[0].clone()


@defined
def sometimes_noisy(x: Tensor) -> Tensor:
    return x + torch.randn_like(x) if x.min() < 0 else x + 0


@defined
def dropping(x: Tensor, dropout_p: float) -> Tensor:
    return nn.functional.dropout(x, dropout_p).clone()


@defined
def scaled(x: Tensor, step: int, rate: float) -> Tensor:
    return x * (rate / step)


def widened(x: Tensor, times: int) -> Tensor:
    return x.repeat(1, times)


def wrongly_faked(x: Tensor) -> Tensor:
    return x.t().contiguous().t()


def unfaked(x: Tensor) -> Tensor:
    return (x @ x.t()).float()


widened = defined(widened, fake=lambda x, times: x.new_empty(len(x), x.shape[1] * times))
wrongly_faked, unfaked = defined(wrongly_faked), defined(unfaked, fake=None)
LIBRARY = torch.library.Library("test_libraries", "FRAGMENT")
for name, kernel in {
    "silent_write": lambda x: x.mul_(2) + 1,
    "silent_counted_write": lambda x: x.mul_(len(CALLS) + 2) + 1,
    "plain": lambda x: x.sin(),
    "with_a_default": lambda x, seen=[0]: x * seen[0],
}.items():
    LIBRARY.define(f"{name}(Tensor x) -> Tensor")
    LIBRARY.impl(name, kernel, "CPU")
    torch.library.register_fake(f"test_libraries::{name}", torch.empty_like, lib=LIBRARY)
ours = torch.ops.test_libraries


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, Kind.PYTORCH) for name in ("square", "noisy", "plain")),
        *((name, Kind.IMPURE) for name in ("counted", "from_settings", "from_a_global", "keeping", "with_a_default")),
    ],
)
def test_a_kernel_in_python_is_pure_only_if_it_names_no_state_and_is_not_run_to_find_out(name, kind):
    before = len(CALLS), len(KEPT)
    assert kind_of(getattr(ours, name).default, (torch.ones(2, 2),), {}) is kind
    assert (len(CALLS), len(KEPT)) == before


def changing_settings(h, call):
    SETTINGS.scale = globals()["SCALE"] = call + 2.0
    result = from_settings(h) + from_a_global(h)
    SETTINGS.scale = globals()["SCALE"] = 0.0
    return result


def under_autocast(function):
    def use(h, call):
        with torch.autocast("cpu", torch.bfloat16, enabled=call != 1):
            return function(h)

    return use


USES = {
    "a counter": lambda h, _: (counted(h), len(CALLS)),
    "settings that change": changing_settings,
    "an operand that it keeps": lambda h, _: (keeping(h + 1).exp(), h.exp()),
    "noise": lambda h, _: (noisy(h), torch.rand(3)),
    "noise that depends on the data": lambda h, _: (sometimes_noisy(h), torch.rand(3)),
    "dropout": lambda h, call: (dropping(h, 0.1 * call), torch.rand(3)),
    "a size among its numbers": lambda h, call: widened(h, call + 2) + 1,
    "a wrong fake kernel": lambda h, _: (wrongly_faked(h).stride(), wrongly_faked(h).sum(0)),
    "a write that no schema declares": lambda h, _: (h + 0, ours.silent_write(h), h + 0),
    "such a write by an impure kernel": lambda h, _: (h + 0, ours.silent_counted_write(h), h + 0),
    "autocast": under_autocast(square),
    "autocast with no fake kernel": under_autocast(unfaked),
    "autocast inside a kernel of PyTorch's": under_autocast(
        lambda h: nn.functional.affine_grid(h[:, :6].reshape(8, 2, 3), (8, 1, 4, 4), align_corners=True)
    ),
    "torchvision": lambda h, _: torchvision.ops.roi_align(h[None, None], [torch.tensor([[0.0, 0, 4, 4]])], 2),
    "running statistics": lambda h, _: (
        (mean := h[0].clone()) + 0,
        torch.batch_norm_update_stats(h, mean, h[1].exp(), 0.1),
        mean + 0,
    ),
    "a conjugate result": lambda h, _: torch.vdot(torch.complex(h[0], h[1]), torch.complex(h[2], h[3]).conj()),
    "complex division": lambda h, _: (torch.complex(h, h.flip(0))[:7, :29] + 1) / torch.complex(h, h)[:7, :29],
}


@pytest.mark.parametrize("use", USES)
def test_an_operator_gives_eagers_results(use, either_tracker):
    def make():
        CALLS.clear(), KEPT.clear()
        loop, seen, calls = classifier(mlp(depth=1), data=batches(rows=8)), [], itertools.count()
        model, optimizer = loop.state

        def loss_of(x, y):
            hidden = model[:2](x)
            seen.append(USES[use](hidden.detach().clone(), next(calls)))
            loss = nn.functional.cross_entropy(model[2:](hidden), y)
            assert loss.isfinite()  # the first call then runs its forward twice
            return loss

        return Loop(training(optimizer, loss_of), loop.state, loop.batches, extra=lambda: (seen, KEPT, len(CALLS)))

    assert_trains_as_eager(make, budget="min", timeout=0.02)


def test_numbers_that_change_at_every_call_need_no_new_plan():
    step = lowtide.optimize(lambda x, n: scaled(x, n, n * n / 2))
    assert [step(torch.ones(()), n).item() for n in range(1, 9)] == [n / 2 for n in range(1, 9)]
    assert step.solves == 1


def test_an_operator_may_be_defined_again_as_in_a_notebook():
    def once(x: Tensor) -> Tensor:
        return x + 1

    def again(x: Tensor) -> Tensor:
        return x + 2

    again.__name__, found = "once", []
    step = lowtide.optimize(lambda x: operator(x).sin())
    for function in (once, again):
        operator = defined(function)
        found += [step(torch.ones(())) for _ in range(2)]
    assert torch.equal(torch.stack(found), torch.tensor([2.0, 2, 3, 3]).sin())


@custom_op("test_libraries::attend", mutates_args=())
def attend(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)


@custom_op("test_libraries::attend_back", mutates_args=("into",))
def attend_back(saved: list[Tensor], into: list[Tensor]) -> None:
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(*saved, 0.0, False)
    for place, gradient in zip(into, gradients, strict=True):
        place.copy_(gradient)


attend.register_fake(aten._scaled_dot_product_flash_attention_for_cpu)


class Attention(torch.autograd.Function):
    """Backward writes into tensors that its caller has made, as flash-attn's does."""

    @staticmethod
    def forward(context, *given):
        context.save_for_backward(*given, *(results := attend(*given)))
        return results[0]

    @staticmethod
    def backward(context, gradient):
        attend_back([gradient, *context.saved_tensors], into := list(map(torch.empty_like, context.saved_tensors[:3])))
        return tuple(into)


def test_a_librarys_attention_is_measured_and_freed_on_time():
    def attending(attention):
        model = nn.ModuleList(nn.Linear(16, 48) for _ in range(12))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def loss_of(x):
            for layer in model:
                x = x + attention(*layer(x).chunk(3, -1))
            return x.square().mean()

        return Loop(training(optimizer, loss_of), (model, optimizer), [(torch.randn(8, 2, 64, 16),)] * 2)

    own, theirs = (
        assert_trains_as_eager(lambda each=each: attending(each)).plan
        for each in (nn.functional.scaled_dot_product_attention, Attention.apply)
    )
    assert theirs.costs == "measured"
    assert theirs.peak_bytes <= 1.1 * own.peak_bytes


def test_an_8_bit_optimizer_is_planned_once_and_updates_early():
    optim = pytest.importorskip("bitsandbytes.optim")

    def make():
        loop = classifier(mlp(128, 6), optim.AdamW8bit, batches(6, 1, 128))
        schedule = torch.optim.lr_scheduler.ExponentialLR(loop.state[1], 0.9)
        loop.between = lambda _: schedule.step()
        return loop

    step = assert_trains_as_eager(make)
    assert step.solves <= 3
    assert step.plan.peak_bytes < step.plan.eager_peak_bytes - 3 * 128 * 128 * 4


def test_a_function_that_is_compiled_as_one_graph_runs_as_plain_pytorch():
    function = torch.compile(lambda x: x.sin() * 2, fullgraph=True, backend=lambda *_: pytest.fail("it was compiled"))
    step = lowtide.optimize(lambda x: function(function(x)))
    with pytest.warns(UserWarning, match="plain PyTorch"):
        assert torch.equal(step(x := torch.arange(3.0)), (x.sin() * 2).sin() * 2)


@defined
def counted_with_a_workspace(x: Tensor) -> Tensor:
    CALLS.append(None)
    return x.repeat(8).view(8, -1).sum(0)


def four_bit_product(x):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    packed, state = bitsandbytes.functional.quantize_4bit(torch.randn(1024, 1024))
    return lambda x: bitsandbytes.matmul_4bit(x[:4096].view(4, 1024), packed.t(), state)


WORKSPACES = {
    "a 4-bit product": four_bit_product,
    "unique": lambda _: lambda x: (x * 2).unique(return_inverse=True)[0][:1] + 1,
    "unique of an input": lambda _: lambda x: x.unique(return_inverse=True)[0][:1] + 1,
    "a selection by a mask": lambda _: lambda x: x.masked_select(x > 0).sum(),
    "an index that is a mask": lambda _: lambda x: x[x > 0].sum(),
    "a write under a mask": lambda _: lambda x: x.index_put((torch.arange(len(x)) < 2**17,), x[: 2**17]).sum(),
    "a quantile": lambda _: lambda x: (x * 2).quantile(0.3) + 1,
    "an impure operator": lambda _: lambda x: counted_with_a_workspace(x + 1).sum(),
}


@pytest.mark.parametrize("name", WORKSPACES)
def test_the_promise_covers_the_workspace(name):
    x = torch.randn(2**18)
    step = lowtide.optimize(WORKSPACES[name](x), timeout=0.1)
    step(x)
    first_bytes = step.plan.arena_peak_bytes
    _, made = traced(lambda: step(x))
    peak_bytes = max(sum(a.size_bytes for a in made if a.born <= block.born < a.freed) for block in made)
    assert peak_bytes <= min(first_bytes, step.plan.arena_peak_bytes) <= 2 * peak_bytes + x.nbytes


def test_the_positions_of_a_mask_are_not_kept():
    weight, x = torch.ones((), requires_grad=True), torch.randn(8, 8, 32, 32)
    step = lowtide.optimize(lambda x: torch.autograd.grad((x * weight)[x > -9].sum(), weight))
    assert torch.equal(step(x)[0], torch.autograd.grad((x * weight)[x > -9].sum(), weight)[0])
    assert step.plan.peak_bytes < 1.5 * x.numel() * x.dim() * 8


def test_the_promise_covers_what_topk_takes_from_the_system():
    step = lowtide.optimize(lambda x: x.topk(5))
    step(x := torch.randn(2**18))
    assert step.plan.peak_bytes >= x.nbytes + 16 * len(x)  # a number and its index for each element


def test_the_promise_covers_the_indices_that_quantile_takes_from_the_system():
    step, x = lowtide.optimize(lambda x: x.quantile(0.5)), torch.randn(2**18)
    assert [step(x) for _ in range(2)] == [x.quantile(0.5)] * 2
    assert step.plan.peak_bytes >= 8 * len(x)


def test_operators_that_return_the_same_are_still_told_apart():
    library = torch.library.Library("lowtide_alike", "DEF")
    for name, work in (("double", lambda x: x.mul_(2)), ("bump", lambda x: x.add_(1))):
        library.define(f"{name}(Tensor(a!) x) -> ()")
        library.impl(name, lambda x, work=work: (work(x), None)[1], "CPU")
        torch.library.register_fake(f"lowtide_alike::{name}", lambda x: None, lib=library)

    def function(x, order):
        made = x * 1
        torch.ops.lowtide_alike.double(made)
        torch.ops.lowtide_alike.bump(made)
        return made, (x * 1).polygamma_(4), (x * 1).polygamma_(order)

    step, x = lowtide.optimize(function), torch.rand(4) + 1
    for order in (5, 6, 4):
        assert all(map(torch.equal, step(x, order), function(x, order)))
