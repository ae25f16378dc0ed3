import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.solve.limits import Limits
from lowtide.solve.pack import fit, make_problem, pack, packer
from lowtide.solve.pack.search import Search
from tests.layouts import GAPPED, Row, optimum, problem_of, random_rows, tiling, valid_height

seeds = st.integers(0, 2**32)
small_cases = st.builds(random_rows, seeds, st.integers(1, 8), st.booleans())


def attempt(rows, floor, capacity):
    return Search(problem_of(rows, floor), np.random.default_rng(0)).attempt(capacity, 10**11, Limits.after(60))


@settings(max_examples=300)
@given(small_cases)
def test_the_search_finds_the_optimum_and_refutes_anything_lower(case):
    rows, floor = case
    best = optimum(rows, floor)
    assert valid_height(rows, attempt(rows, floor, best).offsets, floor) == best
    assert best == problem_of(rows, floor).bound or attempt(rows, floor, best - 1).impossible


@given(small_cases)
def test_a_small_problem_is_packed_optimally_with_a_proof(case):
    rows, floor = case
    layout = pack(problem_of(rows, floor), Limits.after(60))
    assert valid_height(rows, layout.offsets, floor) == layout.height == layout.bound == optimum(rows, floor)


@settings(max_examples=200)
@given(seeds, st.sampled_from([6, 12, 1000]))
def test_a_perfect_tiling_is_put_together_again(seed, height):
    rows = tiling(seed, 25, height)
    assert valid_height(rows, fit(problem_of(rows), Limits.after(60), height).offsets) == height


def test_a_capacity_that_holds_the_load_can_still_be_proven_too_small():
    problem = problem_of(GAPPED)
    assert problem.bound < optimum(GAPPED) == fit(problem, Limits.after(60), problem.bound).bound


def test_a_failure_is_not_retried_for_each_layout_of_an_unrelated_part():
    height = problem_of(GAPPED).bound
    rows = tiling(1, 200, height) + [row._replace(lower=row.lower + 200, upper=row.upper + 200) for row in GAPPED]
    assert attempt(rows, [], height).impossible


def test_bytes_beside_terabytes_stay_exact():
    rows = [row._replace(size=row.size * 2**42) for row in GAPPED] + [Row(0, 9, 4), Row(0, 9, 5)]
    layout = pack(problem_of(rows), Limits.after(60))
    assert valid_height(rows, layout.offsets) == optimum(GAPPED) * 2**42 + 9


def test_a_run_that_stops_by_itself_repeats_exactly():
    problem = problem_of(tiling(5, 400, 10**6))
    first, second = (pack(problem, Limits.after(600), patience=10**8) for _ in range(2))
    assert first.offsets.tolist() == second.offsets.tolist()


@pytest.mark.parametrize("timeout_s", [0, 60])
def test_a_problem_too_large_to_search_whole_gets_a_valid_layout(monkeypatch, timeout_s):
    monkeypatch.setattr(packer, "MAX_SEARCHED", 40)
    rows = tiling(3, 100, 10**6)
    layout = pack(problem_of(rows), Limits.after(timeout_s), patience=10**8)
    assert valid_height(rows, layout.offsets) == layout.height >= layout.bound == 10**6


def test_no_buffers_need_no_room():
    assert pack(make_problem([], [], []), Limits.after(60)).height == 0
