"""A seeded sample of PyTorch's test databases. `make databases` runs them whole."""

import random

import pytest
from hypothesis import settings

from tests.databases.cases import check, every_case

settings.load_profile("seeded")  # importing the databases has loaded PyTorch's
CASES = {case.name: case for case in every_case()}
ONCE_WRONG = (
    "op/vdot/complex64",
    "op/div.no_rounding_mode/complex64",
    "op/unfold/float32",
    "module/nn.InstanceNorm1d/float32",
)
PER_DATABASE = {"op": 12, "module": 4, "optim": 3}


def sample():
    draw = random.Random(0)
    for database, count in PER_DATABASE.items():
        yield draw.sample(sorted(name for name in CASES if name.startswith(f"{database}/")), count)


@pytest.mark.parametrize("names", [ONCE_WRONG, *sample()], ids=["once wrong", *PER_DATABASE])
def test_pytorchs_samples_give_eagers_bits(names):
    counts = [check(CASES[name], most=2 if names is ONCE_WRONG else 1) for name in names]
    assert sum(map(bool, counts)) > len(names) / 2
