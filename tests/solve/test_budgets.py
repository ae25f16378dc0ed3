from dataclasses import replace
from fractions import Fraction
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.core.budget import Budget
from lowtide.core.check import check
from lowtide.core.costs import Transfers
from lowtide.core.errors import BudgetError
from lowtide.core.graph import Role
from lowtide.core.plan import Action
from lowtide.core.simulate import added_s, eager_plan, run_instructions, with_instructions
from lowtide.planning.plan import solved
from lowtide.planning.refusal import refusal
from lowtide.planning.request import ArenaKind, PlanRequest, Target
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Levers
from tests.graphs import Builder, problems, training_chain


def plan_for(problem, budget, timeout_s=30, spill=False, place=True):
    graph, costs = problem
    budget = Budget(size_bytes=budget) if isinstance(budget, int) else budget
    request = PlanRequest(budget, Limits.after(timeout_s), Levers(spill=spill))
    outcome = solved(graph, costs, Target(ArenaKind.PAGES if place else ArenaKind.NONE), request)
    if not outcome.fits:
        raise refusal(graph, outcome, request, "")
    return outcome.plan


@given(problems())
def test_no_budget_adds_no_work(problem):
    plan = plan_for(problem, Budget())
    assert sorted(instruction.index for instruction in plan.instructions) == list(range(len(problem[0].operators)))
    assert plan.peak_bytes <= plan.eager_peak_bytes
    assert plan.arena_peak_bytes is not None


@settings(max_examples=25)
@given(problems(), st.integers(30, 99), st.booleans(), st.booleans())
def test_a_budget_is_met_or_the_minimum_that_is_offered_is(problem, percent, spill, place):
    graph, costs = problem
    budget_bytes = eager_plan(graph, costs).eager_peak_bytes * percent // 100
    try:
        plan = plan_for(problem, budget_bytes, spill=spill, place=place)
    except BudgetError as error:
        assert error.minimum_bytes > budget_bytes
        budget_bytes = error.minimum_bytes
        plan = plan_for(problem, budget_bytes, spill=spill, place=place)
    check(graph, plan, costs, budget_bytes)
    assert spill or all(instruction.action is Action.RUN for instruction in plan.instructions)
    assert place or plan.arena_peak_bytes is None


@given(problems(), st.sampled_from([0, 30]))
def test_a_budget_that_eager_meets_gets_a_plan_even_with_no_time(problem, timeout_s):
    plan = plan_for(problem, Budget(share=Fraction(1)), timeout_s)
    assert plan.promise_bytes <= plan.eager_peak_bytes


@settings(max_examples=15)
@given(problems(), st.booleans())
def test_the_lowest_plan_takes_at_most_twice_the_time(problem, spill):
    plan = plan_for(problem, Budget(lowest=True), spill=spill)
    assert plan.time_s <= 2 * plan.eager_time_s * (1 + 1e-9)
    assert plan.peak_bytes <= plan.eager_peak_bytes


def test_the_lowest_plan_still_recomputes_where_giving_pages_back_would_be_too_slow():
    builder = Builder()
    activations = [builder.value(1024, Role.INPUT, spillable=False)]
    for _ in range(24):
        activations += builder.run([activations[-1]], [1024])
    flowing = activations[-1]
    for activation in activations[::-1]:
        (flowing,) = builder.run([flowing, activation], [1024])
    graph, costs = builder.finish([activations[0], *builder.run([flowing], [6 * 1024])])  # outside the arena
    costs = replace(costs, transfers=replace(costs.transfers, refault_bytes_per_s=1e-3))
    plan = plan_for((graph, costs), Budget(lowest=True))
    assert plan.time_s <= 2 * costs.total_s and plan.promise_bytes < 0.7 * plan.order_bound_bytes


def test_the_lowest_plan_still_recomputes_where_a_repeat_is_quicker_than_a_first_run():
    graph, costs = training_chain(24)
    costs = replace(costs, operators=tuple(replace(cost, shortcut_s=cost.time_s / 2) for cost in costs.operators))
    plan = plan_for((graph, costs), Budget(lowest=True))
    assert plan.time_s <= 2 * costs.total_s and plan.promise_bytes < 0.5 * plan.order_bound_bytes


def test_a_looser_budget_is_not_slower():
    problem = training_chain(16)
    times_s = [plan_for(problem, 16 * 256 + 1024 * slots + 256).time_s for slots in (6, 7, 9, 12, 15, 19)]
    assert times_s == sorted(times_s, reverse=True)
    assert times_s[0] > times_s[-1] == problem[1].total_s


def test_allowing_spills_is_not_slower_and_cheap_ones_are_used():
    graph, costs = training_chain(12)
    budget_bytes = 12 * 256 + 6 * 1024
    alone_s = plan_for((graph, costs), budget_bytes).time_s
    slow, fast = ((graph, replace(costs, transfers=Transfers(rate, rate))) for rate in (1.0, 1e6))
    assert plan_for(slow, budget_bytes, spill=True).time_s <= alone_s
    assert plan_for(fast, budget_bytes, spill=True).time_s < costs.total_s + 1 <= alone_s


def test_the_lowest_plan_spends_no_time_on_a_negligible_saving():
    builder = Builder()
    (tiny,) = builder.run(sizes=[64], time_s=50)
    (small,) = builder.run([tiny], [0], once=True)
    (large,) = builder.run([small], [2**20], time_s=50)
    builder.run([tiny, *builder.run([large], [0])])
    problem = builder.finish()
    assert plan_for(problem, 2**20).time_s == problem[1].total_s + 50
    assert plan_for(problem, Budget(lowest=True)).time_s == problem[1].total_s


def test_a_refusal_names_the_operator_that_cannot_fit():
    builder = Builder()
    weight = builder.value(2048, Role.PARAMETER)
    builder.run([weight], [4096], workspace_bytes=1024, module="encoder.fc")
    with pytest.raises(BudgetError, match=r"can fit in 6\.0 KiB.*'op0' in encoder\.fc alone needs 5\.0 KiB") as caught:
        plan_for(builder.finish([weight]), 6144)
    assert caught.value.minimum_bytes == 2048 + 4096 + 1024


def test_a_refusal_says_when_the_state_itself_is_too_large():
    builder = Builder()
    weights = [builder.value(4096, Role.PARAMETER) for _ in range(2)]
    builder.run([weights[0]], [64])
    with pytest.raises(BudgetError, match=r"state, inputs and results alone take 8\.0 KiB"):
        plan_for(builder.finish(weights), 8000, spill=True)


def test_the_same_seed_gives_the_same_plan():
    first, second = (plan_for(training_chain(20), Budget(share=Fraction(1, 2)), spill=True) for _ in range(2))
    assert first.instructions == second.instructions


def test_a_graph_with_no_operators_has_an_empty_plan():
    builder = Builder()
    problem = builder.finish([builder.value(64, Role.INPUT)])
    assert plan_for(problem, Budget(lowest=True), spill=True).instructions == ()


def test_a_search_that_is_cut_short_repeats_little_more_than_the_budget_needs(monkeypatch):
    def only_the_lowest(self, budget_bytes, limits):
        limits.note_cut()
        return self.lowest(limits, float("inf"))

    graph, costs = problem = training_chain(60, weight_bytes=0)
    budget_bytes = 40 * 1024
    best, lowest = plan_for(problem, budget_bytes, 1), plan_for(problem, Budget(lowest=True), 1)
    monkeypatch.setattr("lowtide.solve.budgets._BudgetSearch.within", only_the_lowest)
    found = plan_for(problem, budget_bytes, 1)
    check(graph, found, costs, budget_bytes)
    assert found.cut_short and found.overhead < 1.5 * best.overhead < lowest.overhead


def test_a_search_that_is_cut_short_does_not_refuse_what_a_greedy_plan_meets(monkeypatch):
    def gives_up(self, budget_bytes, limits):
        limits.note_cut()
        return self.ordered

    graph, costs = problem = training_chain(60, weight_bytes=0)
    monkeypatch.setattr("lowtide.solve.budgets._BudgetSearch.within", gives_up)
    found = plan_for(problem, 40 * 1024, 1)
    check(graph, found, costs, 40 * 1024)
    (solve,) = (each for each in found.solves if each.problem == "remat")
    assert solve.objective == pytest.approx(sum(added_s(graph, costs, found.instructions)))


def test_a_search_that_is_cut_short_may_have_put_off_a_read_until_after_a_write_in_place(monkeypatch):
    """As for ReLU6, whose input is copied for the backward and then overwritten."""
    builder = Builder()
    (made,) = builder.run([given := builder.value(64, Role.INPUT)], [1024])
    (copy,) = builder.run([made], [1024])
    (clamped,) = builder.run(writes=[made])
    graph, costs = problem = builder.finish([given, *builder.run([clamped, copy], [64])])

    def puts_it_off(self, budget_bytes, limits):
        limits.note_cut()
        late = with_instructions(graph, costs, self.ordered, run_instructions(costs, [0, 2, 0, 1, 3]))
        check(graph, late, costs)
        return late

    monkeypatch.setattr("lowtide.solve.budgets._BudgetSearch.within", puts_it_off)
    assert [each.index for each in plan_for(problem, 4096, 1).instructions] == [0, 1, 2, 3]


@settings(max_examples=25)
@given(problems(60), st.floats(0, 1))
def test_the_lowest_plan_can_be_loosened_to_any_budget_above_it(problem, share):
    graph, costs = problem
    lowest = plan_for(problem, Budget(lowest=True), 0.2)
    budget_bytes = lowest.promise_bytes + int(share * lowest.eager_peak_bytes) + 1

    def cut_short(self, budget_bytes, limits):
        limits.note_cut()
        return lowest

    with mock.patch("lowtide.solve.budgets._BudgetSearch.within", cut_short):
        found = plan_for(problem, budget_bytes, 1)
    check(graph, found, costs, budget_bytes)
    assert found.time_s <= lowest.time_s
