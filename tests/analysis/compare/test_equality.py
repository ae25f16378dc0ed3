import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowtide.analysis.compare.equality import GENERATOR, Reference, difference

NUMBERS = st.floats(-1e6, 1e6, width=32)


@given(st.lists(st.tuples(NUMBERS, NUMBERS), min_size=1))
def test_the_difference_is_the_largest_gap(pairs):
    left, right = torch.tensor(pairs).T
    same_bits = all(repr(a) == repr(b) for a, b in pairs)
    assert difference(left, right) == (None if same_bits else max(abs(a - b) for a, b in pairs))


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ([math.nan, math.inf], [math.nan, math.inf], None),
        ([math.nan, math.inf, 1.0], [math.nan, math.inf, 3.0], 2),
        ([math.nan], [1.0], math.inf),
        ([0.0], [-0.0], 0),
        ([1.0], [[1.0]], math.inf),
        ([1.0], [1], math.inf),
        (True, False, 1),
        ([], [], None),
        ([3 + 0j], [4j], 5),
    ],
)
def test_odd_values_shapes_and_types(left, right, expected):
    assert difference(torch.tensor(left), torch.tensor(right)) == expected


def held(folder, leads, loss, state):
    reference = Reference(folder, leads)
    reference.hold("first_result", torch.tensor(1.0))
    reference.hold("last_result", [torch.tensor(loss)])
    reference.hold("state", {name: torch.tensor(value) for name, value in state.items()})
    return reference.figures()


def test_results_state_and_the_generator_are_each_held_against_eagers(tmp_path):
    state = {"weight": 1.0, "bias": 2.0, GENERATOR: 7}
    assert held(tmp_path, True, 2.0, state)["equal"] is held(tmp_path, False, 2.0, state)["equal"] is True
    off = held(tmp_path, False, 2.25, state | {"weight": 1.5, "bias": 2.125})
    assert [off[f"{part}_difference"] for part in ("first_result", "last_result", "state")] == [0, 0.25, 0.5]
    assert "differ: 2; the most: weight" in off["note"]
    drawn = held(tmp_path, False, 2.0, state | {GENERATOR: 9})
    assert (drawn["equal"], drawn["state_difference"]) == (False, 0)
    assert held(tmp_path, False, 2.0, state | {"extra": 0.0})["state_difference"] is None


def test_eager_says_when_it_has_diverged_or_cannot_keep_its_tensors(tmp_path):
    assert "NaN" in held(tmp_path, True, math.nan, {})["note"]
    assert "TMPDIR" in held(tmp_path / "absent", True, 1.0, {})["note"]
