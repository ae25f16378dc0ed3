import math
from dataclasses import replace
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.analysis.fit.batches import Batches
from lowtide.analysis.fit.search import BatchSearch
from lowtide.core.budget import Budget
from lowtide.core.check import check
from lowtide.core.errors import InputError
from lowtide.planning.plan import plan
from lowtide.planning.request import PlanRequest, Target
from lowtide.solve.limits import Limits
from tests.graphs import Builder, training_chain

LAYERS, ROW_BYTES, WEIGHT_BYTES = 6, 1024, 4096


def chain(batch_size):
    return training_chain(LAYERS, ROW_BYTES * batch_size, WEIGHT_BYTES)


def one_value(size_of):
    def capture(batch_size):
        builder = Builder()
        builder.run([], [size_of(batch_size)])
        return builder.finish()

    return capture


def answers(capture, budget_bytes, max_slowdown=2.0, least=1):
    """The attempts, and each batch that was captured."""
    captured = []
    batches = Batches(lambda size: captured.append(size) or capture(size), least)
    request = PlanRequest(Budget(budget_bytes), Limits.after(600), slowdown=max_slowdown)

    def planned(size, request):
        return plan(batches[size].graph, Target(), request, lambda _: batches[size].costs)

    return BatchSearch(batches, Target(), request, planned).answers(), captured


def test_each_lever_names_a_checked_plan_for_a_real_capture_after_few_captures():
    budget_bytes = 1_000_000
    found, captured = answers(chain, budget_bytes)
    # Eager's peak is where backward begins: the weights, the input, every layer's result and one gradient.
    assert found["eager"].batch.size == (budget_bytes - LAYERS * WEIGHT_BYTES) // ((LAYERS + 2) * ROW_BYTES)
    sizes = [attempt.batch.size for attempt in found.values()]
    assert sizes == sorted(sizes) and sizes[3] > 1.4 * sizes[1]
    assert len(captured) <= 7 and {*sizes, sizes[0] + 1} <= set(captured)
    for attempt in list(found.values())[1:]:
        graph, costs = chain(attempt.batch.size)
        check(graph, attempt.plan, costs, budget_bytes)
        assert attempt.plan.arena_peak_bytes is not None and attempt.slowdown <= 2


def test_a_tighter_slowdown_is_kept_and_costs_batch():
    free, some = (answers(chain, 1_000_000, limit)[0] for limit in (1, 1.1))
    assert free["spill"].slowdown == 1 and free["spill"].batch.size == free["reorder"].batch.size
    assert 1 < some["spill"].slowdown <= 1.1 and some["spill"].batch.size > free["spill"].batch.size


@settings(max_examples=25)
@given(
    st.sampled_from([lambda n: n, lambda n: n * n, lambda n: math.isqrt(40 * n), lambda n: n + n // 7 * 50]),
    st.integers(7, 300),
)
def test_the_batch_is_the_one_that_counting_finds_however_sizes_grow(growth, units):
    found, _ = answers(one_value(lambda size: 64 * growth(size)), 64 * units)
    expected = next(size for size in count(1) if growth(size) > units) - 1
    assert found["eager"].batch.size == found["reorder"].batch.size == found["spill"].batch.size == expected


def test_an_operator_that_outgrows_measuring_keeps_a_workspace():
    def capture(batch_size):
        builder = Builder()
        builder.run()
        builder.run([], [64 * batch_size], workspace_bytes=192 * batch_size * (batch_size < 10))
        graph, costs = builder.finish()
        small, large = costs.operators
        operators = replace(small, measured=True), replace(large, measured=batch_size < 10)
        return graph, replace(costs, operators=operators)

    found, _ = answers(capture, 100 * (64 + 192))
    assert [attempt.batch.size for attempt in found.values()] == [100] * 5


def test_where_nothing_fits_each_lever_ends_at_the_smallest_batch():
    found, captured = answers(chain, 1000, least=3)
    assert captured == [3] and {attempt.batch.size for attempt in found.values()} == {3}
    peaks = [attempt.peak_bytes for attempt in found.values()]
    assert peaks == sorted(peaks, reverse=True) and peaks[-1] >= LAYERS * WEIGHT_BYTES


@pytest.mark.parametrize(("most", "budget_bytes"), [(1, 10), (1, 10_000), (8, 10_000)])
def test_sizes_that_stop_growing_are_refused(most, budget_bytes):
    with pytest.raises(InputError, match="no batch is the largest"):
        answers(one_value(lambda size: 64 * min(size, most)), budget_bytes)
