from dataclasses import replace

import numpy as np
import pytest

from lowtide.core.costs import Costs
from lowtide.solve.ilp.order import best_window
from lowtide.solve.limits import Limits
from lowtide.solve.order.problem import build
from lowtide.solve.order.schedule import schedule_of
from tests.graphs import random_problem
from tests.solve.order.brute import all_orders, memory


def in_gigabytes(graph, costs):
    """Sizes that break a solver which is given bytes, and that are whole units."""

    def grown(size_bytes):
        return -(-size_bytes // 64) * 2**30

    graph = replace(graph, storages=tuple(replace(s, size_bytes=grown(s.size_bytes)) for s in graph.storages))
    operators = tuple(replace(cost, workspace_bytes=grown(cost.workspace_bytes)) for cost in costs.operators)
    return graph, Costs(graph.digest, operators)


@pytest.mark.parametrize("solver", ["glpk", "highs"])
@pytest.mark.parametrize(("start", "stop"), [(0, 7), (1, 6)])
@pytest.mark.parametrize("seed", range(8))
def test_the_ilp_matches_brute_force(solver, start, stop, seed):
    graph, costs = in_gigabytes(*random_problem(seed, 7))
    eager, problem = tuple(range(7)), build(graph, costs)
    window = best_window(problem, schedule_of(problem, np.arange(7)), start, stop, Limits.after(60, solver))
    rivals = [order for order in all_orders(graph) if (order[:start], order[stop:]) == (eager[:start], eager[stop:])]
    peaks = {order: max(memory(graph, costs, order)[start + 1 : stop + 1]) for order in rivals}
    assert peaks[(*eager[:start], *window, *eager[stop:])] == min(peaks.values())


def test_there_is_no_window_after_the_deadline():
    problem = build(*random_problem(0, 7))
    assert best_window(problem, schedule_of(problem, np.arange(7)), 0, 7, Limits.after(0, "glpk")) is None
