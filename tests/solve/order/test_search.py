from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.core.check import check
from lowtide.core.errors import InputError
from lowtide.core.graph import Role
from lowtide.core.simulate import eager_plan
from lowtide.solve.limits import Limits
from lowtide.solve.order import reorder, search
from lowtide.solve.order.anneal import anneal
from lowtide.solve.order.cut import split
from lowtide.solve.order.effort import Effort
from lowtide.solve.order.peel import peel
from lowtide.solve.order.problem import UNLIMITED, build
from lowtide.solve.order.schedule import peak_bytes, rearrange, schedule_of
from lowtide.solve.order.tidy import tidy
from tests.graphs import Builder, problems, random_problem, training_chain
from tests.solve.order.brute import all_orders, lowest_peak, memory


def exact():
    return replace(Limits.after(60), order_gap=0.0)


def eager_schedule(graph, costs):
    problem = build(graph, costs)
    return problem, schedule_of(problem, np.arange(len(graph.operators)))


@settings(max_examples=150)
@given(problems(7))
def test_small_graphs_get_the_best_order_and_its_proof(problem):
    plan = reorder(*problem, exact())
    check(problem[0], plan, problem[1])
    assert plan.order_bound_bytes == plan.peak_bytes == lowest_peak(*problem)


@settings(max_examples=100)
@given(problems(6), st.data())
def test_a_cut_gives_the_least_memory_of_any_order_of_its_window(small, data):
    graph, costs = small
    count, orders = len(graph.operators), all_orders(graph)
    first = data.draw(st.sampled_from(orders))
    at = data.draw(st.integers(0, count - 1))
    start, stop = data.draw(st.sampled_from([0, 0, max(0, at - 2)])), data.draw(st.integers(at + 1, count))
    rivals = [order for order in orders if (order[:start], order[stop:]) == (first[:start], first[stop:])]
    problem = build(graph, costs)
    schedule = schedule_of(problem, np.array(first))
    rearrange(problem, schedule, start, split(problem, schedule, start, stop, at, Effort(UNLIMITED, exact())))
    assert tuple(schedule.order) in rivals
    assert list(schedule.during_bytes) == memory(graph, costs, schedule.order)[1:-1]
    least_bytes = min(memory(graph, costs, order)[order.index(first[at]) + 1] for order in rivals)
    assert schedule.during_bytes[schedule.position[first[at]]] == least_bytes


@settings(max_examples=20)
@given(problems(60))
def test_every_plan_is_valid_and_no_worse_than_eager(problem):
    graph, costs = problem
    plan, eager = reorder(graph, costs, Limits.after(60)), eager_plan(graph, costs)
    check(graph, plan, costs)
    assert plan.order_bound_bytes <= plan.peak_bytes <= eager.peak_bytes
    assert (plan.eager_peak_bytes, plan.time_s) == (eager.eager_peak_bytes, eager.time_s)
    assert (plan.solves[0].objective, plan.solves[0].bound) == (plan.peak_bytes, plan.order_bound_bytes)


@given(problems(60))
def test_tidying_raises_no_operator_above_its_own_memory(small):
    problem, schedule = eager_schedule(*small)
    old_bytes = schedule.during_bytes.copy()
    tidy(problem, schedule, 0)
    new_bytes = np.array(memory(*small, schedule.order)[1:-1])
    assert (new_bytes[schedule.position] <= old_bytes).all()


@settings(max_examples=100)
@given(problems(7), st.booleans(), st.data())
def test_peeling_from_any_order_bounds_every_order(small, forward, data):
    problem = build(*small)
    schedule = schedule_of(problem, np.array(data.draw(st.sampled_from(all_orders(small[0])))))
    assert peel(problem, schedule, problem.edge_bytes, forward, Effort(UNLIMITED, exact())) <= lowest_peak(*small)


def test_the_ilp_lowers_a_peak_that_the_searches_leave(monkeypatch):
    monkeypatch.setattr(search, "_search", lambda problem, *_: problem.edge_bytes)
    monkeypatch.setattr(search, "_ILP_S", 60)
    graph, costs = training_chain(2, 64, 4096)
    plan = reorder(graph, costs, Limits.after(60, "glpk"))
    check(graph, plan, costs)
    assert (plan.solves[0].method, plan.peak_bytes) == ("ilp:glpk", lowest_peak(graph, costs))


@pytest.mark.parametrize("seed", range(5))
def test_annealing_alone_finds_the_best_order(seed):
    graph, costs = random_problem(seed, 7)
    problem, schedule = eager_schedule(graph, costs)
    anneal(problem, schedule, 0, exact())
    assert tuple(schedule.order) in all_orders(graph)
    assert peak_bytes(problem, schedule) == lowest_peak(graph, costs)


def test_weights_are_updated_as_soon_as_their_gradient_exists():
    layers, activation_bytes, weight_bytes = 30, 64, 4096
    graph, costs = training_chain(layers, activation_bytes, weight_bytes)
    plan = reorder(graph, costs, exact())
    # All weights, one gradient, each layer's input, and one flowing gradient.
    assert plan.order_bound_bytes == plan.peak_bytes
    assert plan.peak_bytes == (layers + 1) * weight_bytes + (layers + 1) * activation_bytes


def test_memory_is_low_away_from_the_peak_too():
    layers, activation_bytes, weight_bytes = 20, 4096, 64
    graph, costs = training_chain(layers, activation_bytes, weight_bytes)
    order = [instruction.index for instruction in reorder(graph, costs, exact()).instructions]
    assert memory(graph, costs, order)[-2] == (layers + 1) * weight_bytes + activation_bytes


def test_sizes_beyond_float_precision_stay_exact():
    builder = Builder()
    source = builder.value(1, Role.INPUT)
    (large,) = builder.run([source], [2**56 + 1])
    (other,) = builder.run([source], [2**56])
    results = builder.run([large], [1]) + builder.run([other], [2])
    plan = reorder(*builder.finish([source, *results]), exact())
    assert plan.peak_bytes == plan.order_bound_bytes == 2**56 + 4


def test_sizes_beyond_int64_are_refused():
    builder = Builder()
    builder.run([], [2**63])
    with pytest.raises(InputError, match="limit"):
        reorder(*builder.finish(), exact())


def test_a_graph_with_no_operators_has_an_empty_plan():
    builder = Builder()
    plan = reorder(*builder.finish([builder.value(128, Role.INPUT)]), exact())
    assert (plan.instructions, plan.peak_bytes, plan.order_bound_bytes) == ((), 128, 128)


def test_a_passed_deadline_still_gives_a_valid_plan():
    graph, costs = random_problem(1, 200)
    plan = reorder(graph, costs, Limits.after(0))
    check(graph, plan, costs)
    assert plan.peak_bytes <= eager_plan(graph, costs).peak_bytes


@given(problems(7))
def test_a_quick_order_is_valid_and_its_bound_holds(problem):
    plan = reorder(*problem, exact(), quick=True)
    check(problem[0], plan, problem[1])
    assert plan.order_bound_bytes <= lowest_peak(*problem) <= plan.peak_bytes <= plan.eager_peak_bytes


def test_a_run_repeats_exactly():
    problem = random_problem(2, 100)
    assert reorder(*problem, Limits.after(600)).instructions == reorder(*problem, Limits.after(600)).instructions
