from dataclasses import replace

import pytest
from hypothesis import given, settings

from lowtide.core.check import check
from lowtide.core.errors import InputError
from lowtide.core.plan import Action
from lowtide.solve.address import place
from lowtide.solve.limits import Limits
from lowtide.solve.order import reorder
from lowtide.solve.sweep import sweep, sweep_tiles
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


@settings(max_examples=20)
@given(problems())
def test_no_point_needs_more_than_reordering_alone(problem):
    ordered, found = swept(*problem, [0.3])
    alone = place(*problem, ordered, Limits.after(30))
    assert all(point.plan.promise_bytes <= alone.promise_bytes for (point,) in found.values())


def test_a_loose_layout_does_not_put_a_missed_point_above_reordering_alone(monkeypatch):
    def as_loose_as_allowed(graph, costs, plan, limits, enough_bytes=0):
        plan = place(graph, costs, plan, limits)
        return replace(plan, arena_peak_bytes=max(plan.promise_bytes, enough_bytes))

    monkeypatch.setattr("lowtide.solve.sweep.place", as_loose_as_allowed)
    monkeypatch.setattr("lowtide.solve.sweep.check", lambda *_: None)
    _, found = swept(*training_chain(1), [0.9], levers=["remat"])
    assert [(point.clipped, point.reached, point.plan.overhead) for point in found["remat"]] == [(True, 0, 0)]


def test_tiles_that_save_nothing_give_no_points():
    small, large = training_chain(1), training_chain(10)
    terms = [0.1], 30, Limits.after(0)
    assert not sweep_tiles(*large, reorder(*small, Limits.after(30)), *terms)
    assert sweep_tiles(*large, reorder(*large, Limits.after(30)), *terms)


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
