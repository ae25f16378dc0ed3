from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowtide.core.budget import Budget
from lowtide.core.check import check
from lowtide.core.costs import Transfers
from lowtide.core.errors import PlanError
from lowtide.core.graph import Role
from lowtide.core.plan import Action
from lowtide.core.simulate import with_instructions
from lowtide.solve.homes import HomeChoices, homed, plan_with_homes
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Levers
from tests.graphs import Builder, problems, training_chain

MIB = 2**20


def planned(graph, costs, budget, taken=(), possible=None):
    lasting = {graph.values[value] for value in graph.outputs}
    weights = tuple(at for at in sorted(lasting) if graph.storages[at].role is Role.PARAMETER)
    choices = HomeChoices(possible or weights, frozenset(taken))
    return plan_with_homes(graph, costs, choices, budget, Limits.after(1), Levers(True, True, True), lambda *_: False)


@given(problems(40), st.integers(1, 20_000), st.booleans())
def test_every_plan_passes_the_checker_and_a_refusals_peak_is_met(problem, budget_bytes, overlap):
    graph, costs = problem
    large = tuple(replace(each, size_bytes=each.size_bytes * 1024) for each in graph.storages)
    graph = replace(graph, storages=large)
    costs = replace(costs, graph_digest=graph.digest, transfers=Transfers(2e6, 3e6, overlap=overlap))
    lasting = tuple({graph.values[value] for value in graph.outputs})
    plan = planned(graph, costs, Budget(budget_bytes * 1024), possible=lasting)
    check(graph, plan, costs)
    again = planned(graph, costs, Budget(max(1, plan.promise_bytes)), possible=lasting)
    check(graph, again, costs, max(1, plan.promise_bytes))


def test_weights_of_ten_times_the_budget_cost_no_time_where_the_link_is_fast():
    graph, costs = training_chain(80, activation_bytes=64, weight_bytes=MIB)
    costs = replace(costs, transfers=Transfers(4 * MIB, 4 * MIB, overlap=True, refault_bytes_per_s=1e15))
    plan = planned(graph, costs, Budget(8 * MIB))
    assert plan.promise_bytes <= 8 * MIB
    assert plan.time_s <= costs.total_s + 0.5 + 1e-6  # the first fetch and the last return


def test_both_directions_run_at_once():
    builder = Builder()
    weights = [builder.value(MIB, Role.PARAMETER) for _ in range(20)]
    updated = [builder.run(writes=[each], once=True, time_s=0.0)[0] for each in weights]
    graph, costs = builder.finish(updated, None, Transfers(MIB, MIB, overlap=True))
    assert planned(graph, costs, Budget(5 * MIB), taken=range(20)).time_s == pytest.approx(21)


def test_a_frozen_weight_is_never_written_back_and_a_changed_one_must_be():
    builder = Builder()
    frozen, trained = (builder.value(MIB, Role.PARAMETER) for _ in range(2))
    (updated,) = builder.run([frozen], writes=[trained], once=True)
    graph, costs = builder.finish([frozen, updated], alignment_bytes=None)
    plan = planned(graph, costs, Budget(), taken=(0, 1))
    assert [each.index for each in plan.instructions if each.action is Action.SPILL] == [updated]
    for lacking, fault in ((Action.SPILL, "not at home"), (Action.FETCH, "needs value")):
        rest = tuple(each for each in plan.instructions if each.action is not lacking)
        with pytest.raises(PlanError, match=fault):
            check(graph, replace(plan, instructions=rest))
    assert with_instructions(*homed(graph, costs, plan.homes), plan, plan.instructions).peak_bytes == 2 * MIB
