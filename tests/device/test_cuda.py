"""The GPU's checks, which skip without one, and all of the CUDA path that can be tried with none."""

import ctypes
import gc
import weakref
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn

import lowtide
from lowtide.core.budget import format_bytes
from lowtide.core.costs import Transfers
from lowtide.core.errors import CaptureError, InputError
from lowtide.device import find, pinned
from lowtide.device.cpu import Cpu
from lowtide.ir.scratch import takes_any_data
from lowtide.measure.allocations import traced
from lowtide.measure.profile import ProfileSettings
from lowtide.planning.recording import record
from tests.device import checks
from tests.loops import assert_same, assert_trains_as_eager, batches, classifier, mlp, snapshot

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


@needs_gpu
@pytest.mark.parametrize("name", checks.CHECKS)
def test_on_a_gpu(name):
    with checks.deterministic():
        checks.CHECKS[name]("cuda")


@pytest.mark.parametrize("word", ["grad_scaler", "allocators_figures", "reads_values", "static", "switch", "at_home"])
def test_on_the_cpu(word):
    (function,) = (function for name, function in checks.CHECKS.items() if word in name)
    function("cpu")


@needs_no_gpu
@pytest.mark.parametrize("ask", [find.require_device, ProfileSettings])
def test_cuda_is_refused_before_any_work_where_there_is_none(ask):
    with pytest.raises(InputError, match=r"nothing can run on 'cuda'.*estimate"):
        ask("cuda")


class LateStream:
    """Stands for both streams. A copy happens as late as its fence allows, and until then its target holds NaNs."""

    device = "cpu"

    def __init__(self):
        self.queue, self.done, self.longest, self.waited = [], 0, 0, False
        self.pinned = []

    def wait_stream(self, _):
        self.waited = True

    @contextmanager
    def current(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "copy_", lambda *args, **kwargs: self.copy(*args, **kwargs), raising=False)
            yield

    def copy(self, *tensors, non_blocking):
        assert non_blocking and self.waited
        to, source = tensors
        ctypes.memset(to.data_ptr(), 255, to.nbytes)
        self.queue.append((to, source, to.nbytes))
        self.longest, self.waited = max(self.longest, len(self.queue)), False

    def record_event(self):
        return self.done + len(self.queue)

    def wait_event(self, event):
        while self.done < event:
            to, source, size_bytes = self.queue.pop(0)
            assert all(each.untyped_storage().nbytes() >= size_bytes for each in (to, source)), "freed under a copy"
            assert ctypes.string_at(to.data_ptr(), size_bytes) == b"\xff" * size_bytes, "written under a copy"
            ctypes.memmove(to.data_ptr(), source.data_ptr(), size_bytes)
            self.done += 1


@pytest.fixture
def stream(monkeypatch):
    """Makes the CPU a device like CUDA's: no arena, and the real pinned transfers on a stream that runs late."""
    stream = LateStream()

    class Buffer(pinned.PinnedHome):  # outside PyTorch's allocator, as the host is for a GPU
        def __init__(self, size_bytes):
            self.host, self._place = torch.frombuffer(bytearray(size_bytes), dtype=torch.uint8), "cpu"
            self.address, self.size_bytes = self.host.data_ptr(), size_bytes
            stream.pinned.append((size_bytes, weakref.ref(self)))

        def lend(self, on_return):
            weakref.finalize(pages := (ctypes.c_char * self.size_bytes).from_address(self.address), on_return)
            return torch.frombuffer(pages, dtype=torch.uint8)

    class Queued(Cpu):
        asynchronous = True

        def arena(self):
            return None

        def new_home(self, size_bytes):
            return Buffer(size_bytes)

    monkeypatch.setattr(pinned, "_copy_stream", lambda *_: stream)
    monkeypatch.setattr(torch.cuda, "stream", LateStream.current)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(find, "_device", Queued)
    monkeypatch.setattr("lowtide.measure.profile.measure_transfers", lambda _: Transfers(5e10, 5e10, overlap=True))
    return stream


def spilling():
    return classifier(nn.Sequential(nn.BatchNorm1d(128), mlp(128, 3, 0.1)), torch.optim.Adam, batches(3, 256, 128))


def test_no_buffer_is_read_written_or_freed_under_a_copy_and_none_is_held_past_its_fence(stream):
    loops = []
    step = assert_trains_as_eager(lambda: loops.append(spilling()) or loops[-1], budget="55%", spill=True, timeout=20)
    assert step.plan.spilled_bytes and stream.longest > 1 and not stream.queue
    assert "there is no arena" in str(step.plan)
    model, optimizer = loops[-1].state
    state = [*model.parameters(), *(t for each in optimizer.state.values() for t in each.values())]

    def renew_and_step():
        for tensor in state:  # so that the trace sees the state too
            tensor.data = tensor.clone()
        step(*loops[-1].batches[0])

    _, made = traced(renew_and_step, Cpu(torch.device("cpu")))
    peak_bytes = max(sum(a.size_bytes for a in made if a.born <= block.born < a.freed) for block in made)
    assert 0.5 * step.plan.peak_bytes < peak_bytes <= step.plan.peak_bytes


def test_state_at_home_passes_through_the_pinned_transfers(stream):
    step = assert_trains_as_eager(
        lambda: classifier(mlp(256, 8), torch.optim.Adam, batches(3, 16, 256)), budget="3MiB", spill=True, timeout=2
    )
    assert step.plan.home_bytes and stream.longest > 1 and not stream.queue


def test_spills_take_one_pinned_buffer_of_the_planned_size_which_goes_with_the_step(stream):
    loop = spilling()
    step = lowtide.optimize(loop.step, *loop.state, budget="55%", spill=True, timeout=20)
    for batch in loop.batches:
        step(*batch)
    made = len(stream.pinned)
    step(*loop.batches[0])
    (size_bytes,) = (size_bytes for size_bytes, buffer in stream.pinned if buffer())
    assert len(stream.pinned) == made and f"Spilled, to {format_bytes(size_bytes)}" in str(step.plan)
    del step
    gc.collect()
    assert not any(buffer() for _, buffer in stream.pinned)


def test_a_fault_among_running_copies_leaves_the_state_whole(stream):
    loop = spilling()
    step = lowtide.optimize(loop.step, *loop.state, budget="55%", spill=True, timeout=20)
    step(*loop.batches[0])
    before = snapshot(loop)
    with pytest.raises(IndexError):
        step(loop.batches[1][0], loop.batches[1][1] + 100)
    assert not stream.queue
    assert_same(snapshot(loop), before)


def test_a_recomputed_batch_norm_updates_copies_of_its_running_statistics(stream):
    def make():
        parts = [(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU()) for _ in range(4)]
        return classifier(nn.Sequential(*sum(parts, ())).bfloat16(), data=[(x.bfloat16(), y) for x, y in batches()])

    step = assert_trains_as_eager(make, budget="min", timeout=20)
    assert any(f"\n  {at} " in str(step.plan).partition("Recomputed")[2] for at in (1, 4, 7))


def test_with_no_gpu_attention_is_assumed_to_keep_no_scores_and_cudnns_recurrent_layers_are_refused():
    loop = classifier(nn.TransformerEncoderLayer(8, 1, 8), data=[(torch.ones(500, 8), torch.zeros(500, dtype=int))])
    graph = partial(record, loop.step, loop.state, loop.batches[0], {})
    assert max(graph(device="cuda").sizes_bytes) < 500 * 500 <= max(graph().sizes_bytes)
    with pytest.raises(CaptureError, match="cuDNN's recurrent"):
        record(lstm := nn.LSTM(2, 2), (lstm,), (torch.ones(3, 2),), {}, device="cuda")


def test_a_kernel_that_scratch_data_could_make_assert_is_not_run_on_a_gpu():
    def function(x, mask, index):
        return x.sin(), x.masked_fill(mask, 0), x[index], x.masked_scatter(mask, x[:1]), x.index_fill(0, index, 1)

    graph = record(function, (), (torch.ones(4), torch.ones(4, dtype=bool), torch.zeros(2, dtype=int)), {})
    assert [takes_any_data(each.target, each.call) for each in graph.operators] == [True, True, True, True, False]


def test_clipping_on_a_gpu_is_recorded_with_eagers_foreach_kernels():
    def step(x):
        model(x).sum().backward()
        return nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    graph = record(step, (model := nn.Linear(4, 4),), (torch.ones(2, 4),), {}, device="cuda")
    assert {"aten._foreach_norm.Scalar", "aten._foreach_mul_.Tensor"} <= {each.target for each in graph.operators}
