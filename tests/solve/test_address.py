from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lowtide.core.check import check
from lowtide.core.costs import Transfers
from lowtide.core.errors import PlanError
from lowtide.core.graph import Role
from lowtide.core.plan import Action, Instruction
from lowtide.core.simulate import blocks, eager_plan, run_instructions, with_instructions
from lowtide.solve.address import place
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Levers, Search
from tests.graphs import Builder, problems, random_problem, training_chain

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
    assert (plan.time_s > eager.time_s) == bool(releases(plan) or any(each.holes for each in plan.instructions))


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


def taking_turns():
    """State leaves while two tensors meet. Each of those also stands beside it, so one leaves a gap below itself."""
    builder = Builder()
    state = builder.value(256 * KIB, Role.OPTIMIZER_STATE)
    (first,) = builder.run([state], [256 * KIB])
    (second,) = builder.run([first], [256 * KIB])
    builder.run([second, state])
    graph, costs = builder.finish([state], transfers=Transfers(refault_bytes_per_s=256 * KIB))
    one, two, three = run_instructions(costs, range(3))
    instructions = [one, Instruction(Action.SPILL, state), two, Instruction(Action.FETCH, state), three]
    return graph, costs, with_instructions(graph, costs, eager_plan(graph, costs), instructions)


def test_a_gap_that_no_layout_avoids_is_released_unless_the_budget_has_room():
    graph, costs, plan = taking_turns()
    tight, roomy = placed(graph, costs, plan), placed(graph, costs, plan, 768 * KIB)
    assert tight.arena_peak_bytes <= 1.01 * 512 * KIB and tight.time_s > plan.time_s + 0.9
    assert roomy.arena_peak_bytes == 768 * KIB and not any(each.holes for each in roomy.instructions)


def test_the_checker_refuses_a_hole_under_a_tensor_and_a_promise_that_counts_on_one_that_is_not_there():
    graph, costs, plan = taking_turns()
    plan = placed(graph, costs, plan)
    for holes, words in ((((0, 512 * KIB),), "not a gap"), ((), "addresses need")):
        instructions = tuple(replace(each, holes=each.holes and holes) for each in plan.instructions)
        with pytest.raises(PlanError, match=words):
            check(graph, replace(plan, instructions=instructions), costs)


@settings(max_examples=15)
@given(st.integers(0, 9999))
def test_with_spills_and_tensors_of_many_pages_gaps_stay_small(seed):
    graph, costs = random_problem(seed, 14)
    graph = replace(graph, storages=tuple(replace(each, size_bytes=4096 * each.size_bytes) for each in graph.storages))
    costs = replace(costs, graph_digest=graph.digest)
    plan = Search(graph, costs, Levers(spill=True)).descend(eager_plan(graph, costs), Limits.after(30), effort=0.01)
    last = len(plan.instructions) - 1  # no hole counts there
    assume(not any(block.first >= 0 and block.last == last for block in blocks(graph, plan.instructions)))
    assert placed(graph, costs, plan).fragmentation < 0.021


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
