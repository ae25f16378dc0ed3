"""The checker accepts what is valid, and rejects each kind of broken plan by name."""

from dataclasses import replace

import pytest
from hypothesis import given

from lowtide.core.check import check
from lowtide.core.errors import PlanError
from lowtide.core.graph import Role
from lowtide.core.plan import Action, Instruction, Plan
from lowtide.core.simulate import eager_plan
from tests.graphs import Builder, problems


def example():
    builder = Builder()
    weight, x = builder.value(64, Role.PARAMETER), builder.value(64, Role.INPUT, spillable=False)  # values 0, 1
    (a,) = builder.run([x, weight], [128], workspace_bytes=64)  # operator 0, value 2
    (b,) = builder.run([a], [128], overwrites=a, random=True)  # 1, value 3
    (c,) = builder.run([], [64], random=True)  # 2, value 4
    (loss,) = builder.run([b, c], [64])  # 3, value 5
    (updated,) = builder.run([c], writes=[weight], once=True, after=(3,))  # 4, value 6
    return builder.finish([x, loss, updated])


GRAPH, COSTS = example()
PLACED = (
    Instruction(Action.RUN, 0, 64, offsets=(0,), workspace_offset=128),
    Instruction(Action.RUN, 1, offsets=(0,)),
    Instruction(Action.RUN, 2, offsets=(128,)),
    Instruction(Action.RUN, 3, offsets=(None,)),
    Instruction(Action.RUN, 4),
)
# While operator 3 runs: 64 + 64 of state and input, 128 + 64 read, and 64 for the loss.
VALID = Plan(GRAPH.digest, PLACED, 384, 384, 5.0, 5.0, arena_peak_bytes=384)


def unplaced(text):
    """Instructions such as "0 s2 f2 1": run, spill and fetch; "s2+1" overlaps one instruction."""
    instructions = []
    for word in text.split():
        action = {"s": Action.SPILL, "f": Action.FETCH}.get(word[0], Action.RUN)
        index, _, overlap = word.lstrip("sf").partition("+")
        instructions.append(Instruction(action, int(index), 64 * (word == "0"), int(overlap or 0)))
    return replace(VALID, instructions=tuple(instructions), arena_peak_bytes=None)


def edited(moment, **changes):
    return replace(VALID, instructions=(*PLACED[:moment], replace(PLACED[moment], **changes), *PLACED[moment + 1 :]))


def test_valid_plans_pass_with_the_peaks_that_arithmetic_gives():
    check(GRAPH, VALID, COSTS, budget_bytes=384)
    check(GRAPH, unplaced("0 1 2 0 1 3 4"), COSTS)
    check(GRAPH, replace(unplaced("0 s0 1 2 3 f0 4"), peak_bytes=320), COSTS)
    with pytest.raises(PlanError, match="over the budget of 383"):
        check(GRAPH, VALID, COSTS, budget_bytes=383)


@pytest.mark.parametrize(
    ("plan", "fault"),
    [
        (replace(VALID, graph_digest="other"), "another graph"),
        (unplaced("0 1 2 3"), "'op4' never runs"),
        (unplaced("0 1 2 3 4 9"), "not in the graph"),
        (unplaced("1 0 2 3 4"), "needs value 2"),
        (unplaced("0 1 2 3 4 0"), "needs value 0"),
        (unplaced("0 1 2 3 4 4"), "runs twice"),
        (unplaced("0 2 1 3 4"), "out of eager's order"),
        (unplaced("0 1 2 4 3"), "must come after operator 'op3'"),
        (unplaced("s1 0 1 2 3 4"), "cannot be spilled"),
        (unplaced("0 f2 1 2 3 4"), "not spilled"),
        (unplaced("s0 0 1 2 3 4 f0"), "has since been updated"),
        (unplaced("0 1 2 3 s0+1 4"), "while it is being spilled"),
        (unplaced("0 s2+1 f2 1 2 3 4"), "fetched while it is being spilled"),
        (unplaced("0 s2+1 1 2 3 4"), "as its spill ends"),
        (unplaced("0 1 2 3 4 s6+1"), "instructions that do not exist"),
        (replace(VALID, peak_bytes=383), "its instructions reach 384"),
        (replace(VALID, arena_peak_bytes=320), "its addresses need 384"),
        (replace(VALID, order_bound_bytes=385), "above its own peak"),
        (edited(0, workspace_bytes=0), "needs 64"),
        (edited(0, workspace_offset=None), "has no offset"),
        (edited(0, workspace_offset=64), "workspace of operator 'op0' overlaps value 2"),
        (edited(2, offsets=(64,)), "value 4 overlaps value 2"),
        (edited(2, offsets=(136,)), "not aligned"),
        (edited(2, offsets=(-64,)), "negative"),
        (edited(2, offsets=()), "0 offsets for 1"),
        (edited(1, offsets=(192,)), "has another offset"),
        (edited(3, offsets=(192,)), "outlasts the step"),
        (edited(3, release_to=128), "pages that are in use"),
    ],
)
def test_a_broken_plan_is_rejected(plan, fault):
    with pytest.raises(PlanError, match=fault):
        check(GRAPH, plan, COSTS)


def test_arena_pages_count_until_they_are_released():
    builder = Builder()
    builder.run([], [640])
    (result,) = builder.run([], [640])
    graph, _ = builder.finish([result])
    first, second = Instruction(Action.RUN, 0, offsets=(0,)), Instruction(Action.RUN, 1, offsets=(None,))
    kept = Plan(graph.digest, (first, second), 640, 640, 2.0, 2.0, arena_peak_bytes=640)
    check(graph, replace(kept, instructions=(first, replace(second, release_to=0))))
    with pytest.raises(PlanError, match="need 1,280"):
        check(graph, kept)


@given(problems())
def test_checker_and_scorer_agree_on_eagers_order(problem):
    graph, costs = problem
    plan = eager_plan(graph, costs)
    check(graph, plan, costs, budget_bytes=plan.eager_peak_bytes)
    with pytest.raises(PlanError, match="claims a peak"):
        check(graph, replace(plan, peak_bytes=plan.peak_bytes + 1), costs)
