"""State that is larger than the budget lives at home, and training keeps eager's bits."""

import copy
import errno
import gc
import io
import os
import random
import signal
import time
from collections import namedtuple
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import lowtide
from lowtide.core.costs import Transfers
from lowtide.core.errors import PlanError
from lowtide.device import files, homes
from lowtide.runtime import lowering, table
from tests.loops import Loop, assert_same, assert_trains_as_eager, batches, classifier, mlp, run, snapshot, training

MIB = 2**20
WEIGHTS_BYTES = 8 * 256 * 256 * 4
TIGHT = {"budget": "2MiB", "spill": True}


def is_at_home(tensor):
    return bool(homes.home_of(tensor.untyped_storage()))


def wide(optimizer=torch.optim.AdamW, count=3, dropout=0.1):
    """Two MiB of weights."""
    return classifier(mlp(256, 8, dropout), optimizer, batches(count, 32, 256))


def clipping(optimizer=torch.optim.AdamW, every=1, autocast=False, count=4):
    model, calls = mlp(256, 8, 0.1), []
    optimizer = optimizer(model.parameters())

    def step(x, y):
        with torch.autocast("cpu", enabled=autocast):
            loss = functional.cross_entropy(model(x), y)
        loss.backward()
        calls.append(1)
        if len(calls) % every:
            return loss.detach()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    return Loop(step, (model, optimizer), batches(count, 32, 256))


class Lion(torch.optim.Optimizer):
    """Followed operator by operator, with lists."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        weights = self.param_groups[0]["params"]
        for each in weights:
            if not self.state[each]:
                self.state[each]["mean"] = torch.zeros_like(each)
        means, gradients = [self.state[each]["mean"] for each in weights], [each.grad for each in weights]
        torch._foreach_add_(weights, torch._foreach_sign(torch._foreach_lerp(means, gradients, 0.1)), alpha=-1e-3)
        torch._foreach_lerp_(means, gradients, 0.01)


def zeroing_first():
    """The gradients of the step before are still there."""
    model, optimizer = (loop := wide()).state

    def step(x, y):
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    return Loop(step, loop.state, loop.batches)


def averaged():
    loop = wide()
    model, means = loop.state[0], copy.deepcopy(loop.state[0]).requires_grad_(False)

    def step(x, y):
        loss = loop.step(x, y)
        with torch.no_grad():
            torch._foreach_lerp_(list(means.parameters()), list(model.parameters()), 0.1)
        return loss

    return Loop(step, (*loop.state, means), loop.batches)


def routed():
    """The Python reads a value in each layer, and some experts get no rows."""
    experts = nn.ModuleList(nn.Linear(256, 256) for _ in range(8))

    def loss_of(x, _):
        for pair in zip(experts[::2], experts[1::2], strict=True):
            x = pair[int(x[0, 0] > 0)](x).tanh()
        return x.square().mean()

    optimizer = torch.optim.Adam(experts.parameters())
    return Loop(training(optimizer, loss_of), (experts, optimizer), batches(4, 32, 256))


def tied():
    model = nn.ModuleDict({"words": nn.Embedding(512, 256), "body": mlp(256, 8)[:-1]})
    optimizer = torch.optim.AdamW(model.parameters())

    def loss_of(x):
        return functional.cross_entropy(model.body(model.words(x)) @ model.words.weight.T, x)

    return Loop(training(optimizer, loss_of), (model, optimizer), [(torch.randint(512, (32,)),) for _ in range(3)])


def of_many_lengths():
    loop = clipping(every=2, count=0)
    loop.batches = [batches(1, rows, 256)[0] for rows in (32, 40, 8, 44, 64, 31)]
    return loop


def reloading():
    loop = wide(count=4)

    def reload(_):
        for item in loop.state:
            torch.save(item.state_dict(), file := io.BytesIO())
            item.load_state_dict(torch.load(io.BytesIO(file.getvalue())))

    loop.between = reload
    return loop


LOOPS = {
    "adamw": wide,
    "fused": partial(clipping, partial(torch.optim.AdamW, fused=True)),
    "momentum": partial(wide, partial(torch.optim.SGD, lr=0.1, momentum=0.9)),
    "adafactor": partial(wide, torch.optim.Adafactor),
    "own_optimizer": partial(clipping, Lion),
    "accumulation": partial(clipping, every=3, count=7),
    "autocast": partial(clipping, autocast=True),
    "zeroing_first": zeroing_first,
    "averaged": averaged,
    "routed": routed,
    "tied": tied,
    "lengths": of_many_lengths,
    "reloading": reloading,
}


@pytest.fixture
def late_transfers(monkeypatch):
    """Each waits for a random while. What a fetch will fill is spoilt first, and plans count on overlap."""
    transfer, run_copy, draw = files.FileHome.transfer, files.FileHome._copy, random.Random(0)

    def spoilt(home, start, storage, outward):
        if not outward:
            torch.empty(0, dtype=torch.uint8).set_(storage).fill_(255)
        return transfer(home, start, storage, outward)

    monkeypatch.setattr(files.FileHome, "transfer", spoilt)
    monkeypatch.setattr(files.FileHome, "_copy", lambda *args: (time.sleep(draw.random() / 2000), run_copy(*args)))
    monkeypatch.setattr("lowtide.measure.profile.measure_transfers", lambda _: Transfers(2e9, 2e9, overlap=True))


@pytest.mark.parametrize("name", LOOPS)
def test_a_budget_below_the_weights_trains_as_eager(name, late_transfers):
    budget_bytes = 3 * MIB if name == "tied" else 2 * MIB
    plan = assert_trains_as_eager(LOOPS[name], budget=budget_bytes, spill=True).plan
    assert plan.home_bytes >= WEIGHTS_BYTES / 2 and plan.arena_peak_bytes <= budget_bytes


def offloaded(make, **options):
    def wrap(loop):
        lowtide.offload(loop.state[0])
        return lowtide.optimize(loop.step, *loop.state, timeout=1, **options)

    found, step = run(make, wrap)
    assert_same(found, run(make, lambda loop: loop.step)[0])
    return step


@pytest.mark.parametrize("options", [{}, {"budget": "min"}, {"budget": "auto"}, TIGHT | {"static": True}], ids=str)
def test_an_offloaded_model_keeps_all_its_state_at_home(options):
    assert offloaded(wide, **options).plan.home_bytes == 3 * WEIGHTS_BYTES


@pytest.mark.parametrize(
    ("alias", "moves"),
    [
        (lambda model: model.state_dict()["weight"], True),
        (lambda model: model.weight.data[3:].T, True),
        (lambda model: model.weight.detach().numpy(), False),
        (lambda model: model.share_memory().weight.data, False),
    ],
)
def test_an_alias_from_before_offload_goes_on_seeing_the_weight(alias, moves):
    seen = alias(model := nn.Linear(256, 256))
    lowtide.offload(model, "cpu").weight.data.fill_(3)
    assert (seen == 3).all() and is_at_home(model.weight) == moves


def test_a_model_that_was_offloaded_in_inference_mode_can_train():
    model = nn.Linear(256, 256)
    with torch.inference_mode():
        lowtide.offload(model, "cpu")
    model(torch.ones(256, requires_grad=True)).sum().backward()
    assert (model.weight.grad == 1).all()


def test_state_goes_home_without_a_compiler(either_tracker):
    assert offloaded(partial(clipping, every=2), **TIGHT).plan.home_bytes


def test_with_room_to_spare_the_weights_stay():
    loops = []
    step = assert_trains_as_eager(lambda: loops.append(wide()) or loops[-1], budget="5MiB", spill=True)
    model, optimizer = loops[-1].state
    assert not any(map(is_at_home, model.parameters()))
    at_home = [each for entry in optimizer.state.values() for each in entry.values() if is_at_home(each)]
    assert step.plan.home_bytes == sum(each.nbytes for each in at_home) < 2 * WEIGHTS_BYTES


@pytest.mark.parametrize(("frozen", "fused"), [(False, False), (False, True), (True, False)])
def test_a_large_embedding_comes_in_pieces(frozen, fused):
    def make():
        model = nn.Sequential(nn.Embedding(8192, 128).requires_grad_(not frozen), nn.Linear(128, 4))
        data = [(torch.randint(8192, (64,)), torch.randint(4, (64,))) for _ in range(3)]
        return classifier(model, partial(torch.optim.AdamW, fused=fused), data)

    step = assert_trains_as_eager(make, budget="1MiB" if frozen else "7MiB", spill=True)
    assert "in pieces" in str(step.plan)
    with pytest.raises(IndexError):
        step(torch.full((64,), 8192), torch.zeros(64, dtype=torch.long))


def test_a_refusal_names_a_budget_that_works_and_moves_nothing():
    loop = wide()
    with pytest.raises(lowtide.BudgetError) as refusal:
        lowtide.optimize(loop.step, *loop.state, budget="100KiB", spill=True)(*loop.batches[0])
    assert refusal.value.minimum_bytes < WEIGHTS_BYTES and not any(map(is_at_home, loop.state[0].parameters()))
    assert_trains_as_eager(wide, budget=refusal.value.minimum_bytes, spill=True)
    with pytest.raises(lowtide.BudgetError, match="allow spills"):
        assert_trains_as_eager(wide, budget="2MiB")


def test_a_weight_that_numpy_sees_stays_where_it_is():
    def make():
        loop = wide()
        view = loop.state[0][3].weight.detach().numpy()
        loop.extra = view.tolist
        return loop

    assert assert_trains_as_eager(make, budget="3MiB", spill=True).plan.home_bytes


def test_a_checkpoint_is_only_read_and_is_saved_again_as_the_same_bytes(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 256}
    config = transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "first")
    stored, tokens = (tmp_path / "first/model.safetensors").read_bytes(), torch.randint(256, (1, 8))
    plain, model = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first") for _ in range(2))
    assert lowtide.offload(model) is model and is_at_home(model.lm_head.weight)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path / "second")
    assert (tmp_path / "second/model.safetensors").read_bytes() == stored
    assert torch.equal(model.generate(tokens, max_new_tokens=3), plain.generate(tokens, max_new_tokens=3))
    optimizer = torch.optim.AdamW(plain.parameters())
    step = training(optimizer, lambda x: plain(x, labels=x).loss)
    lowtide.optimize(step, plain, optimizer, budget="1500KiB", spill=True, timeout=1)(tokens)
    assert any(map(is_at_home, plain.parameters())) and (tmp_path / "first/model.safetensors").read_bytes() == stored


def test_loaded_optimizer_state_goes_home_at_once():
    loop = wide()
    loop.step(*loop.batches[0])
    fresh = torch.optim.AdamW(lowtide.offload(mlp(256, 8)).parameters())
    fresh.load_state_dict(loop.state[1].state_dict())
    ours, theirs = (next(iter(each.state.values()))["exp_avg"] for each in (fresh, loop.state[1]))
    assert is_at_home(ours) and torch.equal(ours, theirs)


def test_what_a_forked_child_writes_stays_its_own():
    model = lowtide.offload(mlp(256, 1))
    before = model[0].weight.detach().clone()
    if not (child := os.fork()):
        model[0].weight.detach().numpy()[:] = 0
        del model
        os._exit(0)
    os.waitpid(child, 0)
    assert torch.equal(model[0].weight, before)


def open_files(folder):
    return [link for link in Path("/proc/self/fd").iterdir() if str(folder) in str(link.resolve())]


def test_the_file_has_no_name_takes_what_the_plan_says_and_goes_with_the_model(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWTIDE_SPILL_DIR", str(tmp_path))
    monkeypatch.setattr(homes, "_lent", {})
    homes._spare.clear()
    step = offloaded(wide, budget="4MiB")
    (file,) = open_files(tmp_path)
    assert file.stat().st_blocks * 512 == pytest.approx(step.plan.home_bytes, rel=0.1) and not list(tmp_path.iterdir())
    del step
    gc.collect()
    assert not open_files(tmp_path)


def test_too_little_disk_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(MIB))
    monkeypatch.setattr(homes, "_spare", type(homes._spare)(list))
    loop = wide()
    before = snapshot(loop)
    with pytest.raises(lowtide.InputError, match=r"needs 2.0 MiB of disk.*only 1.0 MiB.*LOWTIDE_SPILL_DIR"):
        lowtide.offload(loop.state[0])
    with pytest.raises(lowtide.InputError, match=r"needs \d.\d MiB of disk"):
        lowtide.optimize(loop.step, *loop.state, **TIGHT)(*loop.batches[0])
    assert_same(snapshot(loop), before)
    assert not any(map(is_at_home, loop.state[0].parameters()))


@pytest.mark.parametrize("model", [nn.LazyLinear(3), nn.Linear(2, 2, device="meta")], ids=["lazy", "meta"])
def test_a_weight_with_no_data_is_refused_by_name(model):
    with pytest.raises(lowtide.InputError, match="weight cannot be offloaded"):
        lowtide.offload(model)


@pytest.fixture
def twins():
    """A planned loop and an eager one, each after one step."""
    loops = []
    for _ in range(2):
        torch.manual_seed(0)
        loops.append(wide(dropout=0))
    step = lowtide.optimize(
        loops[0].step, lowtide.offload(loops[0].state[0]), loops[0].state[1], budget="3MiB", timeout=1
    )
    step(*loops[0].batches[0])
    loops[1].step(*loops[1].batches[0])
    return step, *loops


def test_a_kernels_error_leaves_the_state_as_it_was(twins):
    step, loop, eager = twins
    with pytest.raises(IndexError, match="No optimizer update had been applied"):
        step(loop.batches[1][0], loop.batches[1][1] + 100)
    assert_same(snapshot(loop), snapshot(eager))


def test_ctrl_c_among_the_updates_waits_until_all_is_at_home(twins, monkeypatch):
    step, loop, eager = twins
    eager.step(*eager.batches[1])
    update = (adam := import_module("torch.optim.adam")).adam
    monkeypatch.setattr(adam, "adam", lambda *a, **k: (signal.raise_signal(signal.SIGINT), update(*a, **k)))
    with pytest.raises(KeyboardInterrupt):
        step(*loop.batches[1])
    assert_same(snapshot(loop), snapshot(eager))


@pytest.mark.parametrize("writes", [0, 4, 11])
def test_after_a_failed_write_each_weight_and_its_state_are_of_one_step(twins, writes, monkeypatch):
    step, loop, eager = twins
    earlier, write, room = copy.deepcopy(eager.state), os.pwritev, iter(range(writes))
    eager.step(*eager.batches[1])

    def nearly_full(*args):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*args)

    monkeypatch.setattr(os, "pwritev", nearly_full)
    with pytest.raises(OSError, match=r"No space left.*LOWTIDE_SPILL_DIR"):
        step(*loop.batches[1])

    def by_weight(model, optimizer):
        return [torch.cat([t.flatten() for t in (p, *optimizer.state[p].values())]) for p in model.parameters()]

    for ours, *theirs in zip(by_weight(*loop.state), by_weight(*earlier), by_weight(*eager.state), strict=True):
        assert any(torch.equal(ours, each) for each in theirs)


@pytest.mark.parametrize(("verb", "fault"), [("arrive", "before it has arrived"), ("settle", "under its transfer")])
def test_a_table_that_lacks_a_wait_is_not_run(verb, fault, monkeypatch):
    def careless(*args):
        real(*args)
        for chores in (*args[-2].values(), *args[-1].values()):
            chores[:] = [each for each in chores if not (isinstance(each, table.MoveHome) and each.verb == verb)]

    real = lowering.add_transfers
    monkeypatch.setattr(lowering, "add_transfers", careless)
    with pytest.raises(PlanError, match=fault):
        assert_trains_as_eager(wide, **TIGHT)
