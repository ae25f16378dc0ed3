"""The graph models views, in-place writes, random operators and tied weights exactly."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import lowtide
from lowtide.core.costs import estimate
from lowtide.core.graph import Phase, Role
from lowtide.core.simulate import eager_plan
from lowtide.measure.allocations import traced
from lowtide.planning.planner import Planner
from lowtide.planning.recording import record
from tests.loops import batches, classifier, mlp


def graph_of(function, *args, state=()):
    return record(function, state, args, {})


def test_views_are_free_and_a_write_makes_the_next_version():
    def function(x):
        y = x + 1
        y.t()[0].zero_()
        return y.view(-1)[:3]

    graph = graph_of(function, torch.ones(4, 8))
    add, zero = graph.operators
    assert [storage.size_bytes for storage in graph.storages] == [128, 128]
    assert zero.writes == ((add.makes[0], graph.outputs[-1]),)


def test_tied_weights_are_one_storage_with_one_update():
    model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False))
    model[1].weight = model[0].weight
    loop = classifier(model)
    graph = graph_of(loop.step, *loop.batches[0], state=loop.state)
    assert [storage.role for storage in graph.storages].count(Role.PARAMETER) == 1
    assert [operator.phase for operator in graph.operators].count(Phase.UPDATE) == 1


def test_random_operators_keep_their_order():
    graph = graph_of(lambda x: torch.rand(3) + x.sin() + torch.randn(3), torch.ones(3))
    assert [[graph.operators[at].target for at in pair] for pair in graph.first_run_order] == [
        ["aten.rand.default", "aten.randn.default"]
    ]


def test_operators_carry_module_phase_and_flops():
    loop = classifier(nn.Sequential(nn.Linear(32, 16), nn.Linear(16, 4)))
    graph = graph_of(loop.step, *loop.batches[0], state=loop.state)
    found = [(op.module, op.phase, op.flops) for op in graph.operators if op.flops]
    first, second = 2 * 256 * 32 * 16, 2 * 256 * 16 * 4
    forward = [("0", "forward", first), ("1", "forward", second)]
    assert found == [*forward, ("1", "backward", second), ("1", "backward", second), ("0", "backward", first)]


def test_eagers_peak_is_what_a_real_run_allocates():
    loop = classifier(mlp(64, dropout=0.1), torch.optim.SGD, batches(1, rows=2048, width=64))
    graph = graph_of(loop.step, *loop.batches[0], state=loop.state)
    _, real = traced(lambda: loop.step(*loop.batches[0]))
    peak_bytes = max(sum(a.size_bytes for a in real if a.born <= now.born < a.freed) for now in real)
    predicted_bytes = eager_plan(graph, estimate(graph)).eager_peak_bytes
    assert predicted_bytes == pytest.approx(graph.resident_bytes + peak_bytes, rel=0.01)


def test_constants_can_be_read_in_python():
    def function(x):
        lengths = torch.arange(4) + torch.tensor([1, 1, 1, 1])
        dropped = torch.rand([]) < 0.0
        return None if dropped else functional.pad(x, (0, int(lengths.max()) + lengths.tolist()[0]))

    assert graph_of(function, torch.ones(2)).operators[-1].call.results[0].layout.shape == (7,)


def assigns_a_number(x):
    mask = x.new_zeros(4)
    mask[:2] = 3
    return x + mask


def writes_a_literal(x):
    scale = torch.tensor([1.0, 2.0, 3.0, 4.0])
    scale += x
    return scale * torch.as_tensor(2.0)


@pytest.mark.parametrize("function", [assigns_a_number, writes_a_literal, lambda x: x * x.new_tensor([2.0])])
def test_a_step_with_literal_tensors_is_recorded_as_it_runs(function, monkeypatch):
    planned, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda self, graph, *rest: planned.append(graph) or plan(self, graph, *rest))
    assert torch.equal(lowtide.optimize(function, timeout=1)(torch.ones(4)), function(torch.ones(4)))
    assert [graph.digest for graph in planned] == [graph_of(function, torch.ones(4)).digest]


def test_a_literal_that_was_written_is_read_with_its_new_value():
    def function(x):
        return functional.pad(x, (0, int(torch.tensor(2).add_(3))))

    assert graph_of(function, torch.ones(2)).operators[-1].call.results[0].layout.shape == (7,)
