"""A device that works beside its host, against a clock that is run by hand."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowtide.core.describe import describe
from lowtide.core.simulate import eager_plan, run_instructions
from lowtide.core.waiting import charged, waiting_s, with_waiting
from tests.graphs import Builder

TIMES = st.lists(st.tuples(st.integers(1, 20), st.integers(0, 20)), min_size=1, max_size=12)


def queued(times):
    """Operators with these times on the device, and these to launch."""
    builder = Builder()
    for time_s, _ in times:
        builder.run([], [64], time_s=float(time_s))
    graph, costs = builder.finish()
    operators = (replace(cost, launch_s=float(pair[1])) for cost, pair in zip(costs.operators, times, strict=True))
    return graph, replace(costs, operators=tuple(operators))


def clock(times):
    host = device = 0
    for time_s, launch_s in times:
        host += launch_s
        device = max(device, host) + time_s
    return device


@given(TIMES)
def test_no_kernel_starts_before_it_is_queued(times):
    graph, costs = queued(times)
    assert with_waiting(graph, costs, eager_plan(graph, costs)).time_s == clock(times)


@given(TIMES)
def test_the_solvers_sum_is_the_clocks_time_in_eagers_order(times):
    assert charged(*queued(times)).total_s == pytest.approx(clock(times), rel=1e-3)


def test_a_long_kernel_hides_the_launches_after_it_and_not_those_before():
    graph, costs = queued([(100, 1), (1, 10), (1, 10)])
    waits = [waiting_s(graph, costs, run_instructions(costs, order)) for order in ((0, 1, 2), (1, 2, 0))]
    assert waits == [1, 19]


def test_a_plan_says_when_the_host_is_what_the_step_waits_for():
    for times, expected in (([(1, 10)] * 4, True), ([(100, 1)] * 4, False)):
        graph, costs = queued(times)
        assert ("waits for the host" in str(describe(graph, costs, eager_plan(graph, costs)))) == expected
