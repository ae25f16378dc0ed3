"""One schedule for batches of many sizes."""

import gc
import logging
import pickle
import random
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lowtide
from lowtide.device.arena import arena
from lowtide.runtime import summaries
from lowtide.runtime.summaries import summary_of
from tests.loops import assert_same, assert_trains_as_eager, batches, classifier, mlp, snapshot

BUDGET_BYTES = 600_000
"""Eager needs about twice this for 1,024 rows."""


def loop_of(rows, dropout=0.1):
    return classifier(mlp(dropout=dropout), torch.optim.Adam, [batches(1, rows=count)[0] for count in rows])


@settings(max_examples=4)
@given(st.lists(st.integers(1, 700), min_size=6, max_size=6), st.booleans())
def test_any_sizes_train_as_eager(rows, spill):
    assert assert_trains_as_eager(lambda: loop_of(rows), budget=BUDGET_BYTES, spill=spill, timeout=0.2).solves <= 5


def test_every_call_stays_in_the_budget_and_in_the_arena_with_few_solves():
    loop = loop_of(sorted(random.Random(0).sample(range(100, 700), 24)))
    step = lowtide.optimize(loop.step, *loop.state, budget=BUDGET_BYTES, timeout=0.3)
    step(*loop.batches[0])
    for batch in loop.batches:
        missed_bytes = arena().missed_bytes
        step(*batch)
        assert step.plan.peak_bytes <= step.plan.arena_peak_bytes <= BUDGET_BYTES
        assert arena().missed_bytes - missed_bytes < 2048  # wrapped scalars
    assert step.solves <= 5


def test_a_short_batch_is_not_measured_and_recomputes_only_what_it_must(monkeypatch):
    loop = loop_of([700, 700, 400, 100])
    step, recomputed = lowtide.optimize(loop.step, *loop.state, budget=BUDGET_BYTES, timeout=0.3), []
    for batch in loop.batches:
        step(*batch)
        monkeypatch.setattr("lowtide.planning.profiler.profile", None)
        recomputed.append(step.plan.recomputed_operators)
    assert recomputed[1] > recomputed[2] > recomputed[3] == 0
    assert step.solves == 1


def test_a_batch_that_cannot_fit_is_refused_before_it_is_measured_or_changes_anything(monkeypatch):
    loop = loop_of([300, 300, 20_000])
    step = lowtide.optimize(loop.step, *loop.state, budget=BUDGET_BYTES, timeout=0.2)
    step(*loop.batches[0])
    before = snapshot(loop)
    with monkeypatch.context() as patch, pytest.raises(lowtide.BudgetError):
        patch.setattr("lowtide.planning.profiler.profile", None)
        step(*loop.batches[2])
    assert_same(snapshot(loop), before)
    step(*loop.batches[1])
    assert step.solves == 1


def test_memory_does_not_grow_over_a_thousand_lengths(monkeypatch):
    monkeypatch.setattr("lowtide.runtime.programs._CACHES_BYTES", 300_000)
    step, blocks = lowtide.optimize(lambda x: (x.sin() * 2).sum(), budget=10**6), []
    for done, length in enumerate(random.Random(0).sample(range(2, 5000), 2700)):
        assert step(torch.zeros(length)).item() == 0
        if done in (2000, 2699):  # the caches of shared layouts are full by then
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 5000  # keeping each length would take over 50 blocks
    assert step.solves == 1


def test_each_solve_is_logged_with_its_peak_its_cost_and_its_cause(caplog):
    loop = loop_of([200, 150, 500], dropout=0)
    step = lowtide.optimize(loop.step, *loop.state, budget=400_000, timeout=0.2)
    with caplog.at_level(logging.INFO, "lowtide"):
        for batch in loop.batches:
            step(*batch)
    assert len(caplog.messages) == step.solves == 2
    assert all("of a 390.6 KiB budget" in line and "added time" in line for line in caplog.messages)
    assert ["first call" in caplog.messages[0], "these sizes" in caplog.messages[1]] == [True, True]


def test_a_plan_can_be_read_after_a_call_whose_tensors_shrank_by_other_shares():
    step = lowtide.optimize(lambda x: x.sin().cos().exp().sum())
    step(torch.ones(4096))
    program = step._runner.latest
    summary = summary_of(program, program.sizes_bytes // range(1, len(program.sizes_bytes) + 1), None)
    assert summary.peak_bytes == 4096 * 4 + 4096 * 2


@pytest.mark.parametrize("seed", range(4))
def test_products_and_softmaxes_have_eagers_layouts_at_any_size(seed):
    def work(left, right):
        product = left @ right
        return product, product.t().softmax(0), product.t().log_softmax(1), product.t().cumsum(1)

    draw, step = random.Random(seed), lowtide.optimize(work)
    for _ in range(25):
        rows, inner, columns = (draw.choice([0, 1, 2, 3, 7]) for _ in range(3))
        left = draw.choice([torch.randn(rows, inner), torch.randn(inner, rows).t()])
        right = draw.choice([torch.randn(inner, columns), torch.randn(1, columns).expand(inner, -1)])
        for ours, eager in zip(step(left, right), work(left, right), strict=True):
            assert torch.equal(ours, eager) and (not eager.numel() or ours.stride() == eager.stride())


def test_the_promise_at_a_new_length_is_read_without_spelling_out_the_plan(monkeypatch):
    loop, spelt, real = loop_of([200, 150], dropout=0), [], summaries._in_full
    monkeypatch.setattr(summaries, "_in_full", lambda *given: spelt.append(1) or real(*given))
    step = lowtide.optimize(loop.step, *loop.state, budget=400_000, timeout=0.2)
    for batch in loop.batches:
        step(*batch)
    promise_bytes = step.plan.arena_peak_bytes
    assert not spelt
    whole = pickle.loads(pickle.dumps(step.plan))
    assert repr(step.plan) == repr(whole)
    assert whole == step.plan and whole.peak_bytes < whole.arena_peak_bytes == promise_bytes and "Peak" in str(whole)
