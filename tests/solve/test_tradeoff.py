from dataclasses import replace

import pytest
from hypothesis import given, settings

from lowtide.core.budget import Budget
from lowtide.core.check import check
from lowtide.core.simulate import eager_plan
from lowtide.solve.budgets import make_plan
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Levers, Search
from lowtide.solve.tradeoff import fastest, with_ilps
from tests.graphs import problems, training_chain
from tests.schedules import least_added_s


@pytest.mark.parametrize("solver", ["glpk", "highs"])
def test_the_ilp_supplies_a_plan_that_the_search_had_no_time_for(solver):
    graph, costs = training_chain(4, weight_bytes=0)
    search, budget_bytes = Search(graph, costs, Levers()), 5 * 1024
    plan = fastest(search, eager_plan(graph, costs), budget_bytes, Limits.after(0))
    assert plan.peak_bytes > budget_bytes
    plan = with_ilps(search, plan, budget_bytes, replace(Limits.after(30, solver), overhead_gap=0.0))
    check(graph, plan, costs, budget_bytes)
    best_s = least_added_s(graph, costs, budget_bytes, order=range(len(graph.operators)), staged=True)
    solve = plan.solves[-1]
    assert (solve.method, solve.objective, solve.bound) == (f"ilp:{solver}", best_s, pytest.approx(best_s))


def test_a_large_graph_gets_the_bound_that_arithmetic_gives():
    graph, costs = training_chain(30, weight_bytes=0)
    eager = eager_plan(graph, costs)
    budget = Budget(size_bytes=eager.peak_bytes - 5 * 1024)  # five activations must go, at one second each
    solve = make_plan(graph, costs, budget, Limits.after(30, "glpk"), place=False).solves[-1]
    assert (solve.problem, solve.objective, solve.bound) == ("remat", 5, pytest.approx(5))
    assert "order of first runs" in solve.bound_for


@settings(max_examples=8)
@given(problems(12))
def test_plans_made_with_a_solver_are_valid(problem):
    plan = make_plan(*problem, Budget(lowest=True), Limits.after(30, "glpk"), Levers(spill=True))
    check(problem[0], plan, problem[1])
    assert plan.peak_bytes <= plan.eager_peak_bytes
