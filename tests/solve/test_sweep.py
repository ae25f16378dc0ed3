import pytest
from hypothesis import given, settings

from lowtide.core.check import check
from lowtide.core.errors import InputError
from lowtide.core.plan import Action
from lowtide.solve.limits import Limits
from lowtide.solve.order import reorder
from lowtide.solve.sweep import sweep
from tests.graphs import problems, training_chain

SAVINGS = (0.1, 0.25, 0.5, 0.75, 1.0)


def swept(graph, costs, savings=SAVINGS, solver=None, timeout_s=30, **options):
    ordered = reorder(graph, costs, Limits.after(30))
    return ordered, sweep(graph, costs, ordered, savings, timeout_s, Limits.after(0, solver), **options)


@settings(max_examples=8)
@given(problems())
def test_points_are_valid_monotone_and_joint_is_never_worse(problem):
    graph, costs = problem
    ordered, found = swept(graph, costs)
    for lever, points in found.items():
        assert [point.saving for point in points] == list(SAVINGS[: len(points)])
        assert points[-1].clipped or ordered.peak_bytes == 0
        times_s = [point.plan.time_s for point in points]
        assert times_s == sorted(times_s)
        for point in points:
            check(graph, point.plan, costs)
            assert point.plan.arena_peak_bytes is not None
            assert point.plan.arena_peak_bytes == pytest.approx(ordered.peak_bytes * (1 - point.reached))
            assert point.clipped == (point.plan.arena_peak_bytes > ordered.peak_bytes * (1 - point.saving))
            assert [solve.problem for solve in point.plan.solves][-2:] == [lever, "address"]
        for alone, joint in zip(points, found["joint"], strict=False):
            assert alone.clipped or (not joint.clipped and joint.plan.time_s <= alone.plan.time_s)


def test_each_lever_keeps_to_its_own_instructions():
    graph, costs = training_chain(10)
    _, found = swept(graph, costs, [0.25])
    (remat,), (spill,) = found["remat"], found["spill"]
    assert {instruction.action for instruction in remat.plan.instructions} == {Action.RUN}
    assert (
        sum(instruction.action is Action.RUN for instruction in spill.plan.instructions)
        == len(graph.operators)
        < len(spill.plan.instructions)
    )


def test_a_point_that_misses_for_lack_of_time_says_so_and_only_an_impossible_target_ends_the_sweep():
    _, found = swept(*training_chain(10), (0.1, 0.25, 0.95, 1.0), timeout_s=0, levers=["remat"])
    assert [(point.saving, point.clipped, point.plan.cut_short) for point in found["remat"]] == [
        (saving, True, True) for saving in (0.1, 0.25, 0.95)
    ]
    assert all(point.reached <= 0 for point in found["remat"])


def test_a_mistyped_lever_or_saving_is_refused():
    with pytest.raises(InputError, match="Did you mean 'remat'"):
        swept(*training_chain(2), levers=["remta"])
    with pytest.raises(InputError, match="from 0 to 1, not 25"):
        swept(*training_chain(2), [25])
