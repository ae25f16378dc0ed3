import pytest
import torch
from torch import nn

from lowtide.core.costs import ROOFLINES, estimate
from lowtide.core.graph import COLLECTIVE
from lowtide.core.simulate import eager_plan
from lowtide.measure.profile import ProfileSettings, profile
from lowtide.planning.recording import record
from tests.loops import batches, classifier

WIDTHS = (32, 512, 1024, 512, 16)


def graph_for(ranks):
    model = nn.Sequential(nn.BatchNorm1d(32), *map(nn.Linear, WIDTHS, WIDTHS[1:]))
    loop = classifier(model, lambda parameters: torch.optim.SGD(parameters, 0.1), batches(1, rows=8))
    return record(loop.step, loop.state, loop.batches[0], {}, ranks=ranks), model


def test_a_plain_model_is_captured_as_one_rank_with_no_process_group():
    graph, model = graph_for(ranks=4)
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters())
    collectives = [(at, op) for at, op in enumerate(graph.operators) if op.target.startswith(COLLECTIVE)]
    assert [op.after for _, op in collectives] == [(), *((at,) for at, _ in collectives[:-1])]
    assert all(op.once and not graph.storages[graph.values[op.reads[0]]].spillable for _, op in collectives)
    sent = {
        kind: [op.moved_bytes for _, op in collectives if kind in op.target] for kind in ("all_reduce", "broadcast")
    }
    assert sent["broadcast"] == [2 * 32 * 4 * 3 // 4, 8 * 3 // 4]
    assert (len(sent["all_reduce"]), sum(sent["all_reduce"])) == (2, 2 * gradient_bytes * 3 // 4)

    alone = graph_for(ranks=1)[0]
    added_bytes = (
        eager_plan(graph, estimate(graph)).eager_peak_bytes - eager_plan(alone, estimate(alone)).eager_peak_bytes
    )
    assert added_bytes == pytest.approx(gradient_bytes, rel=0.01)  # DDP's buckets


def test_a_profile_estimates_collectives_from_the_link():
    graph, nominal = graph_for(ranks=2)[0], ROOFLINES["cpu"]
    costs = profile(graph, ProfileSettings(repeats=1, transfers=False)).operators
    for operator, cost in zip(graph.operators, costs, strict=True):
        assert cost.measured != operator.target.startswith(COLLECTIVE)
        assert cost.measured or cost.time_s == nominal.launch_s + operator.moved_bytes / nominal.link_bytes_per_s
