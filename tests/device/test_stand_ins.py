"""What lowtide must know of CUDA's libraries, each tried against a stand-in that behaves as their source says."""

import itertools
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from lowtide.capture import at_once
from lowtide.capture.segment import Purpose
from lowtide.device import cuda_graph, pinned
from lowtide.device.find import require_device
from lowtide.ir import kernels, scratch
from lowtide.ir.calls import KernelCall, Layout, Part, Trial, View
from lowtide.measure import trials

aten = torch.ops.aten


class Card:
    """cuBLAS takes a workspace at its first use on the stream, and dropping any graph gives that back to its pool."""

    def __init__(self):
        self.workspace, self.capturing, self.pools = None, None, itertools.count()
        self.graphs_of = {None: float("inf")}

    def multiply(self, *_):
        self.workspace = self.workspace or [self.capturing and self.capturing.own_pool]
        if self.capturing:
            self.capturing.workspace_pool = self.workspace[0]

    def new_graph(card):
        class Graph:
            workspace_pool = "none"

            def capture_begin(self, pool, capture_error_mode):
                card.capturing, self.own_pool = self, ("pool", next(card.pools)) if pool is None else pool
                card.graphs_of[self.own_pool] = card.graphs_of.get(self.own_pool, 0) + 1

            def capture_end(self):
                card.capturing = None

            def pool(self):
                return self.own_pool

            def __del__(self):
                card.workspace = None
                card.graphs_of[self.own_pool] -= 1

        return Graph()


def test_dropping_one_graph_gives_no_other_tensor_the_workspace_of_another(monkeypatch):
    card = Card()
    for name, stand_in in {
        "CUDAGraph": card.new_graph,
        "graph_pool_handle": lambda: ("pool", next(card.pools)),
        "stream": nullcontext,
        "Stream": Mock(),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(cuda_graph, "start_libraries", card.multiply)
    monkeypatch.setattr(cuda_graph, "_FIRST_PRIMERS", {})

    def captured():
        with (capture := cuda_graph.Capture(torch.device("cuda", 7))).active():
            card.multiply()
            return capture.end()

    graphs = [captured(), captured()]
    del graphs[0]
    graphs.append(captured())
    for graph in graphs:  # in the common pool, or a graph's own, the freed block would be handed out again
        assert graph.workspace_pool not in (None, *(each.own_pool for each in graphs))
        assert card.graphs_of[graph.workspace_pool]


def test_scratch_data_is_broadcast_on_the_device_and_not_on_the_host():
    sources = []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            sources.extend(each.device.type for each in args[1:2] if func is aten.copy_.default)
            return func(*args, **kwargs or {})

    with Copies():
        scratch._filled(2**33, Layout((2**31,), (1,), 0, "float32", "meta"), 0)
    assert set(sources) == {"meta"}


def test_ranks_share_what_a_container_lets_them_pin(monkeypatch):
    monkeypatch.setattr("proclimits.get_memory_budget", lambda: SimpleNamespace(limit=2**28, available=2**27))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert pinned.pinnable_bytes(require_device("cpu").memory_bytes()) == 2**28 / 4 / 4


def test_a_trial_that_the_host_refuses_to_pin_has_no_answer_and_is_tried_again(monkeypatch):
    layout = Layout((24, 24), (24, 1), 0, "float32", "cpu")
    call = KernelCall((View(0, layout), View(1, layout)), results=(View(2, layout),))
    trial = Trial("aten.mm.default", call, (Part(call, (layout,) * 3),) * 2)
    with monkeypatch.context() as patch:
        patch.setattr(trials._Run, "_zeros", Mock(side_effect=MemoryError("the system refused to pin")))
        assert trials.same_bits(trial, 2**30) is None
    assert trials.same_bits(trial, 2**30) is True


@pytest.mark.parametrize("in_place", [False, True])
def test_a_copy_to_the_gpu_that_does_not_wait_is_queued_at_once_or_else_waits(in_place):
    host, gpu = torch.ones(4), Mock(device=torch.device("cuda", 0))
    options = {"device": gpu.device, "non_blocking": True}
    issue = at_once.Issue(
        *(aten.copy_.default, (gpu, host, True), {}) if in_place else (aten._to_copy.default, (host,), options)
    )

    def cause(pending):
        follower = Mock(purpose=Purpose.RUN, **{"tracker.status.return_value.pending": pending})
        return at_once._refills(follower, issue)

    assert (cause(pending=False), cause(pending=True)) == (True, False)
    assert not kernels.bound(issue.func, *kernels.deferrable(issue.func, issue.args, issue.kwargs)).get("non_blocking")


def test_products_with_another_type_need_no_fake_kernel_of_pytorchs():
    with FakeTensorMode():
        left, right, total = torch.empty(2, 3, 4).half(), torch.empty(2, 4, 5).half(), torch.empty(3, 5)
        made = kernels.run_fake(aten.bmm.dtype, (left, right, torch.float32), {})
        summed = kernels.run_fake(aten.addmm.dtype_out, (total, left[0], right[0], torch.float32), {"out": total})
    assert (made.shape, made.dtype, summed is total) == ((2, 3, 5), torch.float32, True)
