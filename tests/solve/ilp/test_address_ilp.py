from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.core.check import check
from lowtide.core.simulate import eager_plan
from lowtide.solve import address
from lowtide.solve.ilp.address import improve
from lowtide.solve.limits import Limits
from lowtide.solve.pack import Packing
from tests.graphs import training_chain
from tests.layouts import GAPPED, optimum, problem_of, random_rows, valid_height

pytestmark = pytest.mark.parametrize("solver", ["glpk", "highs"])


def stacked(problem):
    """The worst layout: no two buffers share an address."""
    tops = problem.floor.max() + np.cumsum(problem.size)
    return Packing(tops - problem.size, int(tops[-1]), problem.bound, "greedy")


def improved(rows, solver, floor=None, window=12):
    problem = problem_of(rows, floor)
    return improve(problem, stacked(problem), replace(Limits.after(60, solver), address_gap=0), window)


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(2, 7), st.sampled_from([[], [2, 0, 3, 1]]))
def test_the_address_model_matches_brute_force(solver, seed, count, floor):
    rows, _ = random_rows(seed, count)
    layout = improved(rows, solver, floor)
    assert valid_height(rows, layout.offsets, floor) == layout.height == layout.bound == optimum(rows, floor)


def test_the_address_model_proves_a_bound_above_the_load(solver):
    layout = improved([row._replace(size=row.size * 2**40) for row in GAPPED], solver)
    assert (layout.height, layout.bound, layout.method) == (*[optimum(GAPPED) * 2**40] * 2, f"ilp:{solver}")


def test_rounded_sizes_give_a_valid_layout_and_no_new_bound(solver):
    rows = [row._replace(size=row.size * 2**40 + at) for at, row in enumerate(GAPPED)]
    layout = improved(rows, solver)
    assert valid_height(rows, layout.offsets) == pytest.approx(optimum(GAPPED) * 2**40)
    assert layout.bound == problem_of(rows).bound


def test_a_window_lowers_a_large_layout(solver):
    rows, _ = random_rows(0, 60)
    layout = improved(rows, solver, window=6)
    assert valid_height(rows, layout.offsets) == layout.height < sum(row.size for row in rows)
    assert layout.bound == problem_of(rows).bound


def test_a_plan_says_when_the_ilp_gave_its_addresses(solver, monkeypatch):
    monkeypatch.setattr(address, "pack", lambda problem, *_: stacked(problem))
    monkeypatch.setattr(address, "ILP_S", 60)
    graph, costs = training_chain(3)
    plan = address.place(graph, costs, eager_plan(graph, costs), Limits.after(60, solver))
    check(graph, plan, costs)
    assert (plan.solves[-1].method, plan.arena_peak_bytes) == (f"ilp:{solver}", plan.peak_bytes)
