import pytest

from lowtide.core.budget import parse_budget
from lowtide.core.errors import InputError


@pytest.mark.parametrize(
    ("given", "size_bytes"),
    [
        *((six, 6 * 10**9) for six in (6_000_000_000, 6e9, "6e9", "6 GB", "6gb", "6_000_000_000")),
        ("6GiB", 6 * 2**30),
        (" 1.5 KiB ", 1536),
        (2**60 + 1, 2**60 + 1),
        ("12.5%", 125),
        (None, None),
    ],
)
def test_budgets_are_exact(given, size_bytes):
    assert parse_budget(given).resolve(eager_peak_bytes=1000) == size_bytes


@pytest.mark.parametrize("given", ["", "6G", "6,5 GB", "0%", 0, -1, 0.5, True, float("nan"), float("inf"), [6], "max"])
def test_an_unclear_budget_is_refused_with_the_forms_that_work(given):
    with pytest.raises(InputError, match=r"6GiB.*50%.*min"):
        parse_budget(given)
