from itertools import pairwise

import pytest
from hypothesis import given, settings

from lowtide.core.costs import Transfers
from lowtide.core.plan import Action, Instruction
from lowtide.core.simulate import eager_plan, with_instructions
from lowtide.report.trace import trace
from tests.graphs import Builder, problems
from tests.report.cases import releasing_case


def slices(found):
    """(start, end) in seconds, by track."""
    events = found["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    return {
        name: [(e["ts"] / 1e6, (e["ts"] + e["dur"]) / 1e6) for e in events if e["ph"] == "X" and e["tid"] == track]
        for track, name in names.items()
    }


@pytest.mark.parametrize(
    ("overlap", "operators", "recomputations", "transfers"),
    [
        (False, [(0, 1), (3, 4), (7, 8)], [(6, 7)], [(1, 3), (4, 6)]),
        (True, [(0, 1), (1, 2), (5, 6)], [(3, 4)], [(1, 3), (3, 5)]),
    ],
)
def test_each_kind_of_instruction_has_its_track_and_its_time(overlap, operators, recomputations, transfers):
    builder = Builder()
    (spilled,) = builder.run(sizes=[128])
    (recomputed,) = builder.run(sizes=[64])
    builder.run([spilled, recomputed])
    graph, costs = builder.finish(transfers=Transfers(64.0, 64.0, overlap=overlap))
    first, second, last = (Instruction(Action.RUN, index) for index in range(3))
    instructions = [
        first,
        Instruction(Action.SPILL, spilled, overlap=int(overlap)),
        second,
        Instruction(Action.FETCH, spilled),
        second,
        last,
    ]
    found = trace(graph, costs, with_instructions(graph, costs, eager_plan(graph, costs), instructions))
    moves = {"spills": transfers[:1], "fetches": transfers[1:]}
    assert slices(found) == {"operators": operators, "recomputations": recomputations, **moves}


@settings(max_examples=25)
@given(problems())
def test_slices_follow_each_other_and_the_counter_reaches_the_peak(problem):
    graph, costs = problem
    plan = eager_plan(graph, costs)
    found = trace(graph, costs, plan)
    ran = slices(found)["operators"]
    assert len(ran) == len(graph.operators)
    assert all(before[1] <= after[0] + 1e-12 for before, after in pairwise(ran))
    assert ran[-1][1] == pytest.approx(plan.time_s)
    assert max(e["args"]["total"] for e in found["traceEvents"] if e["name"] == "live bytes") == plan.peak_bytes


@pytest.mark.parametrize("time", [3e-12, 3.0, 3e40])
def test_times_with_no_unit_are_scaled_to_what_a_viewer_can_show(time):
    builder = Builder()
    builder.run(sizes=[1], time_s=time)
    graph, costs = builder.finish(alignment_bytes=None)
    assert slices(trace(graph, costs, eager_plan(graph, costs)))["operators"] == [(0, pytest.approx(3))]


def test_page_faults_lengthen_the_operators_that_cause_them():
    case = releasing_case()
    assert slices(trace(case.graph, case.costs, case.placed))["operators"] == [(0, 3), (3, 4), (4, 5.25)]
