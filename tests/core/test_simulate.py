from dataclasses import replace

import pytest

from lowtide.core.costs import Transfers
from lowtide.core.plan import Action, Instruction
from lowtide.core.simulate import added_s, eager_plan, run_instructions
from tests.graphs import Builder, training_chain


def test_eagers_peak_is_the_weights_and_every_activation():
    # 4 weights; the input and 4 activations; the first gradient.
    assert eager_plan(*training_chain(4)).eager_peak_bytes == 4 * 256 + 6 * 1024


def test_a_plan_overwrites_a_dying_input_and_eager_does_not():
    builder = Builder()
    (a,) = builder.run([], [100])
    graph, costs = builder.finish(builder.run([a], [100], overwrites=a))
    plan = eager_plan(graph, costs)
    assert (plan.peak_bytes, plan.eager_peak_bytes) == (100, 200)


@pytest.mark.parametrize(("overlap", "expected_s"), [(False, 2 + 4), (True, 0 + 1)])
def test_overlapped_transfers_cost_only_what_compute_cannot_hide(overlap, expected_s):
    builder = Builder()
    (a,) = builder.run([], [100])
    builder.run(time_s=3.0)
    builder.run(time_s=3.0)
    builder.run([a])
    graph, costs = builder.finish(transfers=Transfers(50.0, 25.0, overlap=overlap))
    first, second, third, last = run_instructions(costs, range(4))
    spill = replace(Instruction(Action.SPILL, a), overlap=int(overlap))
    assert sum(added_s(graph, costs, [first, spill, second, Instruction(Action.FETCH, a), third, last])) == expected_s
