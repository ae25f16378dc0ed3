"""The logic of replaying graphs, on the CPU. A stand-in graph repeats its kernels on the very addresses that it saw."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lowtide import private
from lowtide.device.arena import arena
from lowtide.runtime import graphed
from tests.loops import assert_trains_as_eager, batches, classifier, mlp


class Graph(list):
    replays = 0

    def replay(self):
        Graph.replays += 1
        for kernel, (args, kwargs, results) in self:
            for result, new in zip(results, tree_leaves(kernel(*args, **kwargs)), strict=True):
                result.copy_(new)


class Capture(TorchDispatchMode):
    def __init__(self, _):
        super().__init__()
        self.graph, self.kept = Graph(), []

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        result = kernel(*args, **(kwargs or {}))
        if not kernel.is_view and kernel.overloadpacket.__name__ not in ("set_", "empty", "empty_like"):
            self.graph.append(
                (kernel, tree_map_only(torch.Tensor, self.alias, (args, kwargs or {}, tree_leaves(result))))
            )
        return result

    def alias(self, tensor):
        if not self.arena <= tensor.data_ptr() < self.arena + 2**28:  # as a graph's own pool keeps it
            self.kept.append(tensor.untyped_storage())
        return graphed._unowned(tensor)

    @contextmanager
    def active(self):
        self.arena, state = arena().reserve(1), torch.get_rng_state()
        with pytest.MonkeyPatch.context() as patch, private.usual_dispatch(), private.below_autograd(), self:
            patch.setattr(private, "bare_dispatch", nullcontext)
            yield
        torch.set_rng_state(state)

    def begin(self):
        self.graph = Graph()

    def end(self):
        self.graph.kept = self.kept
        return self.graph


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setattr(graphed, "Capture", Capture)
    monkeypatch.setattr(graphed, "can_be_graphed", lambda _: True)
    monkeypatch.setattr(graphed, "noting_waits", lambda: nullcontext([]))
    monkeypatch.setattr(Graph, "replays", 0)


def scheduled(data):
    loop = classifier(mlp(64, dropout=0.2), torch.optim.AdamW, data)
    schedule = torch.optim.lr_scheduler.ExponentialLR(loop.state[1], 0.9)
    loop.between = lambda _: schedule.step()
    return loop


def test_graphs_give_eagers_bits_with_new_inputs_draws_and_learning_rates():
    assert_trains_as_eager(lambda: scheduled(batches(7, width=64)), static=True, budget="64MiB")
    assert Graph.replays


def test_an_input_that_stays_where_it_is_needs_no_room_for_a_copy():
    assert_trains_as_eager(lambda: scheduled(batches(1, width=64) * 6), static=True, budget="min")
    assert Graph.replays


def test_a_step_has_no_graphs_if_the_copies_of_its_inputs_would_break_the_budget():
    assert_trains_as_eager(lambda: scheduled(batches(6, width=64)), static=True, budget="min")
    assert not Graph.replays


def test_a_step_that_waits_for_the_device_has_no_graphs(monkeypatch):
    monkeypatch.setattr(graphed, "noting_waits", lambda: nullcontext(["a wait"]))
    assert_trains_as_eager(lambda: scheduled(batches(6, width=64)), static=True, budget="64MiB")
    assert not Graph.replays


def test_a_capture_that_fails_costs_nothing_but_the_graphs(monkeypatch):
    def refuse(_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(Capture, "begin", refuse)
    assert_trains_as_eager(lambda: scheduled(batches(6, width=64)), static=True, budget="64MiB")
    assert not Graph.replays
