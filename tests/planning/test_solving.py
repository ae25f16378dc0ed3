"""What a busy machine does to a plan, and what is kept of it."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lowtide
from lowtide.core.budget import Budget
from lowtide.planning import planner
from lowtide.solve.limits import Limits
from lowtide.solve.planner import make_plan
from tests.graphs import random_problem, training_chain
from tests.loops import assert_trains_as_eager, batches, classifier, mlp
from tests.rewrite.test_tiles import head


@pytest.fixture
def busy(monkeypatch):
    """While the list has an entry, every deadline has passed."""
    switch, expired = [], Limits.expired
    late = property(lambda limits: (limits.note_cut() or True) if switch else expired.fget(limits))
    monkeypatch.setattr(Limits, "expired", late)
    return switch


def deep(rows):
    return classifier(mlp(32, 8), data=batches(2, rows))


def planned(make, **options):
    loop = make()
    step = lowtide.optimize(loop.step, *loop.state, **options)
    step(*loop.batches[0])
    return step.plan


def test_a_plan_from_a_search_that_was_cut_short_says_so_and_is_not_final(busy, monkeypatch):
    make = partial(deep, 1001)
    busy.append(True)
    hurried = planned(make, budget="min")
    busy.clear()
    finished = planned(make, budget="min")
    assert hurried.cut_short and "cut short" in str(hurried)
    assert not finished.cut_short and "cut short" not in str(finished)
    assert finished.arena_peak_bytes < 0.8 * hurried.arena_peak_bytes
    monkeypatch.setattr(planner, "make_plan", None)
    assert planned(make, budget="min") == finished


@pytest.mark.parametrize("make", [partial(deep, 1002), partial(head, lengths=(65, 65), frozen=True)])
def test_the_lowest_peak_is_never_above_a_plan_that_is_known(busy, make):
    known = planned(make, budget="60%")
    busy.append(True)
    assert assert_trains_as_eager(make, budget="min").plan.arena_peak_bytes <= known.arena_peak_bytes


def test_a_budget_that_a_known_plan_meets_is_not_refused_on_a_busy_machine(busy):
    planned(partial(deep, 1003), budget="60%")
    busy.append(True)
    assert planned(partial(deep, 1003), budget="70%").cut_short


@settings(max_examples=8)
@given(st.integers(0, 999), st.booleans())
def test_with_time_to_finish_equal_inputs_give_an_equal_plan(seed, spill):
    problem = random_problem(seed, 14) if seed else training_chain(12)
    one, other = (make_plan(*problem, Budget(lowest=True), Limits.after(each), spill) for each in (1000, 3000))
    assert one.instructions == other.instructions and not one.cut_short
