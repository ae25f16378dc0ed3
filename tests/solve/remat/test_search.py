import math
import tracemalloc
from dataclasses import replace
from threading import Event

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowtide.core.check import check
from lowtide.core.costs import Transfers
from lowtide.core.graph import Role
from lowtide.core.plan import Action
from lowtide.core.simulate import eager_plan, with_instructions
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Levers, Search
from lowtide.solve.remat.chain import Chain, Found, run_chain
from lowtide.solve.remat.overlap import overlap_transfers
from tests.graphs import Builder, problems, training_chain
from tests.schedules import least_added_s, tight_cases

REMAT, SPILL, JOINT = Levers(), Levers(recompute=False, spill=True), Levers(spill=True)


def fitted(problem, budget_bytes, levers=REMAT):
    graph, costs = problem
    plan = Search(graph, costs, levers).fit(eager_plan(graph, costs), budget_bytes, Limits.after(30))
    check(graph, plan, costs, budget_bytes)
    return plan


def annealed(search, percent, seed):
    """Eager's plan after one short, hot chain, and what the chain believes of it."""
    eager, tasks = eager_plan(search.graph, search.costs), search.tasks
    start = Found(tasks.encode(eager.instructions), eager.peak_bytes, tasks.least_time)
    chain = Chain(start, eager.peak_bytes * percent // 100, 1e-3, 2.0, 1.0, seed)
    found = run_chain(tasks, chain, Limits.after(600), Event())
    return with_instructions(search.graph, search.costs, eager, tasks.decode(found.sequence)), found


@pytest.mark.parametrize("levers", [REMAT, SPILL, JOINT])
@given(problems(60), st.integers(20, 95), st.integers(0, 1000))
def test_a_chain_keeps_every_rule_and_counts_bytes_as_the_checker_does(levers, problem, percent, seed):
    search = Search(*problem, levers)
    plan, found = annealed(search, percent, seed)
    check(search.graph, replace(plan, peak_bytes=found.peak_bytes), search.costs)
    assert search.floor.size_bytes <= plan.peak_bytes <= plan.eager_peak_bytes


@pytest.mark.parametrize("levers", [REMAT, JOINT])
@given(problems(60), st.sampled_from([1.0, 1.02, 1.1, 1.3]))
def test_a_descent_stays_within_its_time(levers, problem, slowdown):
    most_s = slowdown * problem[1].total_s
    plan = Search(*problem, levers).descend(eager_plan(*problem), Limits.after(600), most_s, effort=0.01)
    assert plan.time_s <= most_s * (1 + 1e-9)


@pytest.mark.parametrize(("levers", "size"), [(REMAT, 7), (SPILL, 5), (JOINT, 4)])
def test_the_search_finds_the_best_plan_of_small_graphs(levers, size):
    for search, eager, budget_bytes in tight_cases(12, size, levers):
        best_s = least_added_s(search.graph, search.costs, budget_bytes, levers.recompute, levers.spill)
        plan = search.fit(eager, budget_bytes, Limits.after(30))
        added_s = plan.time_s - search.costs.total_s if plan.peak_bytes <= budget_bytes else math.inf
        assert added_s == pytest.approx(best_s, abs=1e-9)


def test_no_plan_is_below_the_floor():
    for search, _, _ in tight_cases(15, 3, JOINT):
        assert least_added_s(search.graph, search.costs, search.floor.size_bytes - 1, spill=True) == math.inf


@pytest.mark.parametrize("slots", [4, 5])
def test_a_chain_of_layers_is_recomputed_as_well_as_by_any_staged_plan(slots):
    problem, budget_bytes = training_chain(5, weight_bytes=0), slots * 1024
    plan = fitted(problem, budget_bytes)
    staged_s = least_added_s(*problem, budget_bytes, order=range(len(problem[0].operators)), staged=True)
    assert 0 < plan.time_s - problem[1].total_s <= staged_s < math.inf


def test_an_in_place_chain_is_recomputed_whole_and_before_its_weight_is_updated():
    builder = Builder()
    weight = builder.value(64, Role.PARAMETER)
    (value,) = builder.run([weight], [1024])
    for _ in range(3):
        (value,) = builder.run(writes=[value])
    (loss,) = builder.run([value], [0], once=True)
    (gradient,) = builder.run([loss], [0], workspace_bytes=1024, once=True)
    (updated,) = builder.run([gradient], writes=[weight], once=True)
    builder.run([value, gradient])
    order = [instruction.index for instruction in fitted(builder.finish([updated]), 1024 + 64).instructions]
    assert [index for index in order if index != 6] == [0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 7]
    assert order.index(6) > 6


def test_state_is_spilled_within_the_step_and_is_back_at_its_end():
    builder = Builder()
    moments = builder.value(4096, Role.OPTIMIZER_STATE)
    (gradient,) = builder.run(sizes=[64], workspace_bytes=4096)
    (updated,) = builder.run([gradient], writes=[moments], once=True)
    plan = fitted(builder.finish([updated]), 4096 + 64, JOINT)
    assert [instruction.action for instruction in plan.instructions] == [
        Action.SPILL,
        Action.RUN,
        Action.FETCH,
        Action.RUN,
    ]


def test_transfers_hide_behind_compute_where_the_device_allows_it():
    builder = Builder()
    (saved,) = builder.run(sizes=[1024], once=True)
    (token,) = builder.run([saved], [0])
    for workspace_bytes in (0, 0, 1024, 0, 0):
        (token,) = builder.run([token], [0], workspace_bytes=workspace_bytes)
    builder.run([token, saved])
    for overlap, added_s in ((False, 4), (True, 0)):
        problem = builder.finish(transfers=Transfers(512.0, 512.0, overlap=overlap))
        assert fitted(problem, 1024, JOINT).time_s == problem[1].total_s + added_s


@given(problems(60), st.integers(20, 90), st.integers(0, 3000))
def test_overlapped_transfers_stay_valid_and_within_the_budget(problem, percent, spare_bytes):
    graph, costs = problem[0], replace(problem[1], transfers=Transfers(500.0, 800.0, overlap=True))
    plan, _ = annealed(Search(graph, costs, JOINT), percent, 0)
    budget_bytes = plan.peak_bytes + spare_bytes
    instructions = overlap_transfers(graph, costs, plan.instructions, budget_bytes)
    check(graph, with_instructions(graph, costs, plan, instructions), costs, budget_bytes)


def test_the_search_of_1500_operators_takes_a_few_mebibytes():
    fitted(training_chain(6), 6 * 1024)  # loads the kernels
    graph, costs = training_chain(375)
    eager = eager_plan(graph, costs)
    tracemalloc.start()
    try:
        plan = Search(graph, costs, REMAT).fit(eager, eager.peak_bytes // 2, Limits.after(30), effort=0.05)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert plan.peak_bytes <= eager.peak_bytes // 2
    assert peak_bytes < 6 * 2**20
