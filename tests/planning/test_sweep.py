import pytest
from hypothesis import given, settings

from lowtide.core.check import check
from lowtide.core.costs import estimate
from lowtide.core.errors import InputError
from lowtide.core.plan import Action
from lowtide.core.simulate import eager_plan
from lowtide.planning.sweep import sweep
from lowtide.solve.address import place
from lowtide.solve.limits import Limits
from lowtide.solve.order import reorder
from lowtide.zoo.load import load
from lowtide.zoo.spec import choose
from tests.graphs import problems, training_chain

SAVINGS = (0.1, 0.25, 0.5, 0.75, 1.0)


def swept(graph, costs, savings=SAVINGS, solver=None, timeout_s=30, **options):
    ordered = reorder(graph, costs, Limits.after(30))
    return ordered, sweep(graph, costs, ordered, savings, Limits.after(timeout_s, solver), **options)


@settings(max_examples=8)
@given(problems())
def test_points_are_valid_monotone_and_joint_is_never_worse(problem):
    graph, costs = problem
    ordered, found = swept(graph, costs)
    for points in found.values():
        assert [point.saving for point in points] == list(SAVINGS[: len(points)])
        assert not points[-1].outcome.fits or ordered.peak_bytes == 0
        times_s = [point.outcome.plan.time_s for point in points]
        assert times_s == sorted(times_s)
        for point in points:
            check(graph, point.outcome.plan, costs)
            assert point.outcome.plan.arena_peak_bytes is not None
            assert point.outcome.plan.arena_peak_bytes == pytest.approx(ordered.peak_bytes * (1 - point.reached))
            assert point.outcome.fits != (point.outcome.plan.arena_peak_bytes > ordered.peak_bytes * (1 - point.saving))
        for alone, joint in zip(points, found["joint"], strict=False):
            assert not alone.outcome.fits or (
                joint.outcome.fits and joint.outcome.plan.time_s <= alone.outcome.plan.time_s
            )


@settings(max_examples=20)
@given(problems())
def test_no_point_needs_more_than_reordering_alone(problem):
    ordered, found = swept(*problem, [0.3])
    alone = place(*problem, ordered, Limits.after(30))
    assert all(point.outcome.plan.promise_bytes <= alone.promise_bytes for (point,) in found.values())


def test_tiles_are_chosen_for_each_target_and_left_out_where_none_help():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    graph = load(*choose("llama", seq_len=512, lora=2, options=sizes))
    _, found = swept(graph, estimate(graph), (0.3, 0.85), timeout_s=0.3, levers=["tiles"])
    mild, deep = (point.outcome for point in found["tiles"])
    assert mild.fits and deep.fits and mild.tile_bytes > deep.tile_bytes > 0
    assert swept(*training_chain(4), levers=["tiles"])[1] == {}


def test_savings_are_shares_of_the_order_that_is_given():
    graph = load(*choose("tests.analysis.factories:mlp", batch_size=16))
    eager = eager_plan(graph, costs := estimate(graph))
    (point,) = sweep(graph, costs, eager, [0.1], Limits.after(1), ["remat"])["remat"]
    assert reorder(graph, costs, Limits.after(1)).peak_bytes < eager.peak_bytes
    assert point.outcome.budget_bytes == int(0.9 * eager.peak_bytes)


def test_each_lever_keeps_to_its_own_instructions():
    graph, costs = training_chain(10)
    _, found = swept(graph, costs, [0.25])
    (remat,), (spill,) = found["remat"], found["spill"]
    assert {instruction.action for instruction in remat.outcome.plan.instructions} == {Action.RUN}
    assert (
        sum(instruction.action is Action.RUN for instruction in spill.outcome.plan.instructions)
        == len(graph.operators)
        < len(spill.outcome.plan.instructions)
    )


def test_a_point_that_misses_for_lack_of_time_says_so_and_only_an_impossible_target_ends_the_sweep():
    _, found = swept(*training_chain(10), (0.25, 0.6, 0.95, 1.0), timeout_s=0, levers=["remat"])
    assert [(point.saving, not point.outcome.fits, point.outcome.plan.cut_short) for point in found["remat"]] == [
        (0.25, False, True),
        (0.6, True, True),
        (0.95, True, True),
    ]
    assert all(0.25 <= point.reached < 0.6 for point in found["remat"])


def test_a_mistyped_lever_or_saving_is_refused():
    with pytest.raises(InputError, match="Did you mean 'remat'"):
        swept(*training_chain(2), levers=["remta"])
    with pytest.raises(InputError, match="from 0 to 1, not 25"):
        swept(*training_chain(2), [25])
