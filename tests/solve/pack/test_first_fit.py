import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lowtide.solve.pack import FREE
from lowtide.solve.pack.first_fit import first_fit
from tests.layouts import Row, lowest_free, problem_of, random_rows, together

cases = st.builds(random_rows, st.integers(0, 2**32), st.integers(1, 80), st.booleans())


@given(cases)
def test_each_buffer_takes_the_lowest_free_offset(case):
    rows, floor = case
    placed = {at: (row, row.fixed) for at, row in enumerate(rows) if row.fixed != FREE}
    for at, row in enumerate(rows):
        if at not in placed:
            placed[at] = row, lowest_free(row, placed.values(), floor)
    offsets = first_fit(problem_of(rows, floor), np.arange(len(rows)))
    assert offsets.tolist() == [placed[at][1] for at in range(len(rows))]


def test_first_fit_keeps_its_place_when_its_lists_grow():
    rows = [Row(at, 3000 - at, 1, 2) for at in range(1000)] + [Row(at, at + 1, 1) for at in range(1000, 2000)]
    assert first_fit(problem_of(rows), np.arange(2000)).tolist() == [*range(0, 2000, 2), *[1] * 1000]


@given(cases)
def test_sections_keep_every_conflict_and_the_peak_load(case):
    rows, floor = case
    problem = problem_of(rows, floor)
    sharing = (problem.first[:, None] < problem.end) & (problem.first < problem.end[:, None])
    assert sharing.tolist() == [[together(one, other) for other in rows] for one in rows]
    loads = [sum(floor[at : at + 1]) + sum(r.size for r in rows if r.lower <= at < r.upper) for at in range(50)]
    assert problem.load.max() == max(loads)
