import math
from dataclasses import replace

import pytest

from lowtide.core.check import check
from lowtide.core.costs import Transfers
from lowtide.core.simulate import eager_plan
from lowtide.solve.ilp.overhead import overhead_bound_s
from lowtide.solve.ilp.remat import solve_remat
from lowtide.solve.ilp.spill import solve_spill
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Levers, Search
from tests.graphs import Builder, training_chain
from tests.schedules import least_added_s, tight_cases

REMAT, SPILL, JOINT = Levers(), Levers(recompute=False, spill=True), Levers(spill=True)
solvers = pytest.mark.parametrize("solver", ["glpk", "highs"])


def exactly(solver):
    return replace(Limits.after(30, solver), overhead_gap=0.0)


def brute_force_s(search, budget_bytes, staged=False):
    order, levers = range(len(search.graph.operators)), search.levers
    return least_added_s(search.graph, search.costs, budget_bytes, levers.recompute, levers.spill, order, staged)


@solvers
@pytest.mark.parametrize(
    ("solve", "levers", "size"), [(solve_remat, REMAT, 8), (solve_spill, SPILL, 6), (solve_remat, JOINT, 5)]
)
def test_each_model_is_exact_for_its_plans(solver, solve, levers, size):
    solved = 0
    for search, eager, budget_bytes in tight_cases(10, size, levers):
        expected_s = brute_force_s(search, budget_bytes, staged=levers.recompute)
        choice = solve(search, eager, budget_bytes, exactly(solver))
        assert choice.bound_s == pytest.approx(expected_s, abs=1e-5)
        assert (choice.plan is None) == (expected_s == math.inf)
        if choice.plan:
            check(search.graph, choice.plan, search.costs, budget_bytes)
            assert choice.plan.time_s - search.costs.total_s == pytest.approx(expected_s, abs=1e-5)
            solved += 1
    assert solved >= 3


@pytest.mark.parametrize(("levers", "size", "solver"), [(REMAT, 7, "glpk"), (SPILL, 5, "highs"), (JOINT, 4, "glpk")])
def test_the_relaxation_is_below_every_plan_with_that_order(levers, size, solver):
    positive = 0
    for search, eager, budget_bytes in tight_cases(15, size, levers):
        bound_s = overhead_bound_s(search, eager, budget_bytes, exactly(solver))
        assert bound_s <= brute_force_s(search, budget_bytes) + 1e-6
        positive += 0 < bound_s < math.inf
    assert positive >= 3


@pytest.mark.parametrize(("overlap", "expected_s"), [(False, 8), (True, 4 - 3)])
def test_the_relaxation_charges_only_the_transfers_that_cannot_hide(overlap, expected_s):
    builder = Builder()
    (value,) = builder.run(sizes=[1024])
    builder.run(sizes=[1024])
    builder.run([value])
    graph, costs = builder.finish(transfers=Transfers(256.0, 256.0, overlap=overlap))
    bound_s = overhead_bound_s(Search(graph, costs, SPILL), eager_plan(graph, costs), 1024, exactly("glpk"))
    assert bound_s == pytest.approx(expected_s)


@solvers
def test_sizes_that_must_be_rounded_still_fit_in_bytes(solver):
    graph, costs = training_chain(4, activation_bytes=2**40 + 1, weight_bytes=7)
    search, eager = Search(graph, costs, REMAT), eager_plan(graph, costs)
    budget_bytes = 5 * 2**40 + 2**39
    choice = solve_remat(search, eager, budget_bytes, exactly(solver))
    check(graph, choice.plan, costs, budget_bytes)
    assert choice.plan.time_s - costs.total_s == brute_force_s(search, budget_bytes, staged=True) > 0
