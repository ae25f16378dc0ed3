import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.core.check import check
from lowtide.core.errors import PlanError
from lowtide.core.plan import Action, Instruction, Plan
from lowtide.core.simulate import blocks, eager_plan
from lowtide.core.structure import MOVABLE, NONE, ONCE, structure_of
from lowtide.planning.flat import as_arrays
from lowtide.planning.quick.check import check_arrays
from lowtide.solve.quick import Demands, lowest_order, quick_plan
from lowtide.solve.quick.lifetimes import lifetimes
from tests.graphs import problems, training_chain


def demands_of(graph, costs):
    sizes = np.array([storage.size_bytes for storage in graph.storages], np.int64)
    workspaces = np.array([cost.workspace_bytes for cost in costs.operators], np.int64)
    return Demands(structure_of(graph), sizes, workspaces, np.array([c.time_s for c in costs.operators]))


def spelt_out(graph, plan):
    def address(offset):
        return None if offset == NONE else int(offset)

    instructions, copy = [], len(graph.initial)
    for at, index in enumerate(plan.schedule.indices.tolist()):
        operator, addresses = graph.operators[index], map(address, (plan.workspace_offsets[at], plan.releases[at]))
        offsets = tuple(map(address, plan.offsets[copy : copy + len(operator.makes)]))
        instructions.append(
            Instruction(Action.RUN, index, int(plan.schedule.workspaces_bytes[at]), 0, offsets, *addresses)
        )
        copy += len(operator.results)
    return Plan(graph.digest, tuple(instructions), 0, plan.peak_bytes, 0, 0, 0, plan.arena_peak_bytes)


def passes(checker, *arguments):
    try:
        checker(*arguments)
    except PlanError:
        return False
    return True


@settings(max_examples=300)
@given(problems(60), st.floats(0.5, 1.1), st.sampled_from([None, 64]))
def test_both_checkers_pass_each_quick_plan_within_its_limit(problem, share, unit_bytes):
    graph, costs = problem
    demands, limit_bytes = demands_of(graph, costs), int(share * eager_plan(graph, costs).peak_bytes)
    if plan := quick_plan(demands, limit_bytes, unit_bytes):
        check(graph, spelt_out(graph, plan), costs, limit_bytes)
        check_arrays(demands.structure, demands.sizes_bytes, demands.workspaces_bytes, plan, 64, limit_bytes)
    assert plan or unit_bytes or share < 1


@settings(max_examples=400)
@given(problems(25), st.integers(0, 2**32))
def test_the_two_checkers_agree_on_a_damaged_plan(problem, seed):
    graph, costs = problem
    demands, draw = demands_of(graph, costs), random.Random(seed)
    plan = quick_plan(demands, int(0.9 * eager_plan(graph, costs).peak_bytes), 64) or lowest_order(demands, 64)
    plan = plan._replace(
        offsets=plan.offsets.copy(), releases=plan.releases.copy(), workspace_offsets=plan.workspace_offsets.copy()
    )
    column = draw.choice(
        [plan.offsets[len(graph.initial) :], plan.releases, plan.workspace_offsets, plan.schedule.workspaces_bytes]
    )
    column[draw.randrange(len(column))] = draw.choice([0, 32, 64 * draw.randrange(60)])
    spelt = spelt_out(graph, plan)
    arrays = demands.structure, demands.sizes_bytes, demands.workspaces_bytes, as_arrays(graph, spelt), 64, None
    assert passes(check_arrays, *arrays) == passes(check, graph, spelt, costs)


@pytest.mark.parametrize(
    ("runs", "fault"),
    [
        ([1, 0, 2, 3, 4, 5, 6, 7], "has not been made"),
        ([0, 1, 2, 3, 7, 4, 5, 6], "destroyed in place"),
        ([0, 1, 2, 3, 4, 5, 6, 6], "runs twice"),
        ([0, 1, 2, 3, 4, 5, 6, 0], "destroyed in place"),
        ([0, 1, 2, 3, 4, 5, 6, 2], "never runs"),
    ],
)
def test_the_checker_names_a_wrong_order(runs, fault):
    demands = demands_of(*training_chain(2))
    plan = lowest_order(demands, None)
    plan = plan._replace(schedule=plan.schedule._replace(indices=np.array(runs, np.int32)))
    with pytest.raises(PlanError, match=fault):
        check_arrays(demands.structure, demands.sizes_bytes, demands.workspaces_bytes, plan, 64, None)


@given(problems(40))
def test_lifetimes_are_the_scorers_blocks(problem):
    graph, costs = problem
    demands = demands_of(graph, costs)
    plan = quick_plan(demands, int(0.85 * eager_plan(graph, costs).peak_bytes), None) or lowest_order(demands, None)
    lives = lifetimes(demands.structure, plan.schedule)
    expected = [
        (*block.values[0], block.last) for block in blocks(graph, spelt_out(graph, plan).instructions) if block.values
    ]
    assert sorted(
        zip(*(each[lives.heads].tolist() for each in (lives.born, lives.values, lives.last)), strict=True)
    ) == sorted(expected)


def test_a_chain_fits_in_a_few_times_the_square_root_of_its_depth_for_one_more_forward():
    layers = 400
    graph, costs = training_chain(layers, weight_bytes=0)
    plan = quick_plan(demands_of(graph, costs), 1024 * 4 * int(layers**0.5), None)
    assert len(plan.schedule.indices) - len(graph.operators) <= 1.2 * layers


def test_updates_run_early_where_that_saves_recomputing():
    graph, costs = training_chain(8, activation_bytes=64, weight_bytes=4096)
    demands = demands_of(graph, costs)
    demands.structure.flags[demands.structure.flags & ONCE > 0] |= MOVABLE
    plan = quick_plan(demands, 11 * 4096, None)
    check(graph, spelt_out(graph, plan), costs, 11 * 4096)
    assert len(plan.schedule.indices) == len(graph.operators)
