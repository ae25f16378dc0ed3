"""A step may read values, and take shapes and raw pointers from them."""

import copy
import ctypes
import io
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.testing._internal.two_tensor import TwoTensor

import lowtide
from lowtide.device.cpu import Cpu
from lowtide.measure.allocations import traced
from tests.loops import Loop, assert_trains_as_eager, batches, classifier, mlp, training


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def written_by_pointer(tensor):
    ctypes.memset(tensor.data_ptr(), 0, 64)
    return tensor + 1


def written_by_numpy_after_a_use(tensor):
    array = tensor.numpy()
    before = tensor * 2
    array[:] = 3
    return before, tensor * 2


def packed(tensor):
    sequences = rnn.pack_padded_sequence(tensor[:, :, None], (tensor[0] > 0).long() + 1, enforce_sorted=False)
    return rnn.pad_packed_sequence(sequences)


@torch.library.custom_op("lowtide_tests::through_numpy", mutates_args=())
def through_numpy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sin(tensor.numpy()))


USES = {
    "python numbers": lambda h: (float(h[0, 0]), int(h[0, 1] * 9), bool(h[0, 2] > 0), math.exp(h[1, 0]), h.tolist()),
    "text": lambda h: (f"{h[0, 0]:.3f}", str(h[0]), repr(h)),
    "an index": lambda h: [1, 2, 3, 4][h[0].argmax() % 4],
    "a tensor of tensors": lambda h: torch.tensor([h[0, 0], h[1, 1]]),
    "comparisons": lambda h: (torch.equal(h, h + 0), torch.allclose(h, -h), h[0, 0] in h),
    "shapes": lambda h: (h.nonzero(), h[h > 0], h.round().unique(), h.repeat_interleave((h[0] > 0).long(), 1)),
    "a masked write": lambda h: h.index_put((h > 0,), h[h > 0] * 2),
    "numpy": lambda h: (torch.tensor(h.numpy() * 2), np.asarray(h).sum().item()),
    "dlpack": lambda h: (torch.from_dlpack(h) + 1, np.from_dlpack(h).tolist()),
    "a capsule": lambda h: torch.from_dlpack(torch.utils.dlpack.to_dlpack(h)) + 1,
    "a pointer": written_by_pointer,
    "a write through numpy": written_by_numpy_after_a_use,
    "copies": lambda h: (copy.deepcopy(h), pickle.loads(pickle.dumps(h)), saved(h)),
    "a custom operator": through_numpy,
    "a tensor subclass": lambda h: (TwoTensor(h, h * 2).sin() @ h.t()).b,
    "sparse": lambda h: h.relu().to_sparse() @ h.t(),
    "a distribution": lambda h: (torch.distributions.Gamma(h.exp(), 1).sample(), torch.multinomial(h.exp(), 2)),
    "packed sequences": packed,
    "ctc": lambda h: functional.ctc_loss(h[:, None].log_softmax(2), h[:1, :2].abs().sign().long(), [8], [2]),
    "a quantile": lambda h: (h.quantile(0.3), torch.nanquantile(h, h[0, :2].sigmoid(), 1)),
    "a loss whose result has a large storage": lambda h: functional.smooth_l1_loss(h, h.flip(0)),
    "a write after dlpack": lambda h: (array := np.from_dlpack(h), h.add_(1), array.tolist())[2],
    "small normal draws": lambda h: [
        torch.randn(n, dtype=d) for d in (h.dtype, torch.double) for n in (1, 2, 2, 3, 18)
    ],
    "strided normal draws": lambda h: (torch.randn(1), h[:, ::2].normal_(), h[:, ::2].normal_(), torch.randn(1)),
    "quantizing": lambda h: torch.quantize_per_tensor(h, 0.1, 0, torch.qint8).dequantize(),
    "resizing": lambda h: torch.add(h, 1, out=torch.empty(0)),
    "a CPU with an index": lambda h: (h.to("cpu:0") + torch.ones(1, device="cpu:0")).sum().item(),
    "a checked factorization": lambda h: torch.linalg.cholesky(h @ h.t() + torch.eye(8)),
}


@pytest.mark.parametrize("use", USES)
def test_the_step_gets_eagers_values(use):
    if use == "a tensor subclass" and torch.__version__ < "2.12":
        pytest.skip("this PyTorch reaches lowtide before the subclass, which is then refused")

    def make():
        loop, seen = classifier(mlp(depth=1), data=batches(rows=8)), []
        model, optimizer = loop.state

        def loss_of(x, y):
            hidden = model[:2](x)
            seen.append(USES[use](hidden.detach().clone()))
            return functional.cross_entropy(model[2:](hidden), y)

        return Loop(training(optimizer, loss_of), loop.state, loop.batches, extra=lambda: seen)

    assert_trains_as_eager(make, timeout=0.05)


def test_a_read_before_backward_stays_inside_the_budget_from_the_first_call():
    loop = classifier(mlp(64, depth=12), data=batches(1, rows=4096, width=64))
    model, optimizer = loop.state

    def checked(x, y):
        loss = functional.cross_entropy(model(x), y)
        assert loss.isfinite()
        return loss

    warm, step = (lowtide.optimize(training(optimizer, checked), *loop.state, budget="40%", timeout=2) for _ in "12")
    warm(*loop.batches[0])  # stores the profile, since traces cannot be nested
    for _ in range(2):
        _, made = traced(lambda: step(*loop.batches[0]), Cpu(torch.device("cpu")))
        peak_bytes = max(sum(a.size_bytes for a in made if a.born <= block.born < a.freed) for block in made)
        assert peak_bytes <= 0.4 * step.plan.eager_peak_bytes
    assert step.solves == 1


def test_kept_tensors_are_ordinary_afterwards_and_keep_their_views_and_history():
    weight, kept = torch.ones(3, requires_grad=True), []
    step = lowtide.optimize(lambda x: kept.extend([made := (x * weight).exp(), made.detach()[1:]]))
    for number in (0.0, 1.0):
        step(torch.full((3,), number))
    kept[0].sum().backward()
    kept[1].zero_()
    assert (type(kept[0]), kept[0].tolist(), weight.grad.tolist()) == (torch.Tensor, [1, 0, 0], [0, 0, 0])
    assert torch.equal(kept[2], torch.ones(3).exp())


def test_a_numpy_view_of_a_weight_sees_its_update_and_can_write_to_it():
    def make():
        loop = classifier(mlp(depth=1))
        step, bias = loop.step, loop.state[0][0].bias

        def watched(x, y):
            view = bias.detach().numpy()
            step(x, y)
            seen, doubled = view.tolist(), bias.detach() * 2
            view[:4] = 0
            return seen, doubled

        return Loop(watched, loop.state, loop.batches)

    assert_trains_as_eager(make, timeout=0.05)


def test_a_thread_that_is_given_work_after_the_update_sees_the_new_weights():
    def make():
        loop, pool = classifier(mlp(depth=1)), ThreadPoolExecutor(1)
        step, bias = loop.step, loop.state[0][0].bias
        return Loop(lambda x, y: (step(x, y), pool.submit(bias.tolist).result()), loop.state, loop.batches)

    assert_trains_as_eager(make, timeout=0.05)


def test_the_profiler_sees_each_kernel_once_with_its_shapes(capfd):
    step = lowtide.optimize(lambda x: x.sin().cos())
    step(torch.ones(3))
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profiler:
        step(torch.ones(3))
    assert [event.input_shapes for event in profiler.events() if event.name == "aten::sin"] == [[[3]]]
    assert "no data" not in capfd.readouterr().err


def test_a_compiled_submodule_runs_as_plain_pytorch_and_says_so():
    def make(compiled):
        model = mlp()
        if compiled:
            model[1].compile(backend=lambda *_: pytest.fail("it was compiled"))
        return classifier(model)

    makers = iter((False, True))
    with pytest.warns(UserWarning, match="torch.compile as plain PyTorch"):
        assert_trains_as_eager(lambda: make(next(makers)))


def test_dynamic_rope_follows_a_longer_batch_and_the_way_back():
    def make():
        sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, max_position_embeddings=8, rope_parameters=rope)
        model = transformers.LlamaForCausalLM(config)
        optimizer = torch.optim.AdamW(model.parameters())
        data = [(torch.randint(64, (2, length)),) for length in (6, 12, 12, 6)]
        return Loop(training(optimizer, lambda ids: model(ids, labels=ids).loss), (model, optimizer), data)

    assert_trains_as_eager(make, timeout=0.1)


def test_layers_that_count_in_python_train_as_eager():
    def make():
        loop = classifier(nn.Sequential(nn.BatchNorm1d(32, momentum=None), mlp(depth=1)))
        step, average = loop.step, torch.optim.swa_utils.AveragedModel(loop.state[0])
        return Loop(lambda *b: (step(*b), average.update_parameters(loop.state[0])), (*loop.state, average), batches())

    assert_trains_as_eager(make, timeout=0.1)
