from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.core.check import check
from lowtide.core.costs import Transfers
from lowtide.core.graph import Role
from lowtide.core.plan import Action, Instruction
from lowtide.core.simulate import eager_plan, run_instructions, with_instructions
from lowtide.solve.address import place
from lowtide.solve.limits import Limits
from tests.graphs import Builder, problems, training_chain

KIB = 1024


def placed(graph, costs, plan=None, budget_bytes=None, solver=None):
    plan = place(graph, costs, plan or eager_plan(graph, costs), Limits.after(30, solver), budget_bytes)
    check(graph, plan, costs)
    return plan


def releases(plan):
    return {
        moment: instruction.release_to
        for moment, instruction in enumerate(plan.instructions)
        if instruction.release_to is not None
    }


def large_result():
    """64 KiB of temporaries, all dead before a result of 64 KiB is made."""
    builder = Builder()
    (large,) = builder.run(sizes=[64 * KIB])
    (small,) = builder.run([large], [KIB])
    results = builder.run([small], [64 * KIB])
    return builder.finish(results, transfers=Transfers(refault_bytes_per_s=KIB))


@settings(max_examples=300)
@given(problems(), st.sampled_from([None, 1.0, 1.1, 3.0]))
def test_the_checker_accepts_every_placed_plan(problem, share):
    graph, costs = problem
    eager = eager_plan(graph, costs)
    plan = placed(graph, costs, eager, share and int(share * eager.peak_bytes))
    assert plan.solves[-1].objective == plan.arena_peak_bytes >= plan.peak_bytes == eager.peak_bytes
    assert (plan.time_s > eager.time_s) == bool(releases(plan))


def test_a_training_step_has_no_gaps_and_no_releases():
    plan = placed(*training_chain(40))
    assert plan.arena_peak_bytes == plan.peak_bytes
    assert not releases(plan)


def test_the_arena_is_released_before_a_large_result_and_that_costs_time():
    plan = placed(*large_result())
    assert plan.arena_peak_bytes == 65 * KIB
    assert releases(plan) == {2: KIB}
    assert plan.time_s == pytest.approx(3 + 64)


def test_a_budget_with_room_is_met_without_releases():
    plan = placed(*large_result(), budget_bytes=129 * KIB)
    assert (plan.arena_peak_bytes, releases(plan), plan.time_s) == (129 * KIB, {}, 3)


def test_placing_twice_charges_releases_once():
    graph, costs = large_result()
    assert placed(graph, costs, placed(graph, costs)).time_s == pytest.approx(3 + 64)


def test_spilled_state_and_the_arena_take_turns_with_one_release():
    builder = Builder()
    state = [builder.value(8 * KIB, Role.OPTIMIZER_STATE) for _ in range(8)]
    builder.run(builder.run(sizes=[64 * KIB]))
    graph, costs = builder.finish(state)
    spills, fetches = ([Instruction(action, value) for value in state] for action in (Action.SPILL, Action.FETCH))
    plan = with_instructions(
        graph, costs, eager_plan(graph, costs), [*spills, *run_instructions(costs, [0, 1]), *fetches]
    )
    plan = placed(graph, costs, plan)
    assert (plan.arena_peak_bytes, releases(plan)) == (64 * KIB, {10: 0})


def test_a_plan_is_placed_even_after_the_deadline():
    graph, costs = training_chain(10)
    plan = place(graph, costs, eager_plan(graph, costs), Limits.after(0))
    check(graph, plan, costs)
    assert plan.arena_peak_bytes is not None


def test_a_graph_with_no_operators_promises_its_state():
    builder = Builder()
    assert placed(*builder.finish([builder.value(100, Role.PARAMETER)])).arena_peak_bytes == 100


def test_an_abstract_graph_gets_no_addresses():
    graph, costs = training_chain(2)
    assert placed(replace(graph, alignment_bytes=None), costs).arena_peak_bytes is None
