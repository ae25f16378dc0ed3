"""Files past the limits are refused at once, and what is written stays text in a spreadsheet."""

import csv
import io
import resource
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lowtide.formats import small_yaml
from lowtide.formats.sheets import csv_text, unguarded
from tests.formats.hostile import HOSTILE

CHAIN = "".join(f"a{at + 1}: &a{at + 1} [[[*a{at}]]]\n" for at in range(9))
MORE = {
    "a loop": ("a: &a [*a]", "inside what it stands for"),
    "nested through aliases": (f"a0: &a0 [x]\n{CHAIN}", "nested deeper"),
    "large": ("a: " + "x" * 2**20, "1 MiB"),
    "two documents": ("a: 1\n---\nb: 2", "not valid YAML"),
}


@pytest.mark.parametrize(("text", "cause"), (HOSTILE | MORE).values(), ids=HOSTILE | MORE)
def test_a_model_file_past_the_limits_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        small_yaml.parse(text.encode())


def test_aliases_and_merges_within_the_limits_are_read():
    found = small_yaml.parse(b"a: &a {x: 1e-5, y: 2}\nb: {<<: *a, y: 3}")
    assert found["b"] == {"x": 0.00001, "y": 3}


@given(
    st.recursive(
        st.integers() | st.booleans(), lambda each: st.lists(each) | st.dictionaries(st.integers(), each), max_leaves=9
    )
)
def test_small_data_comes_back(data):
    assert small_yaml.parse(yaml.safe_dump(data).encode()) == data


@given(st.lists(st.text("=+-@' \t\n,\"1a"), min_size=2, max_size=4))
def test_no_cell_starts_as_a_formula_and_each_comes_back(cells):
    for row in csv.reader(io.StringIO(csv_text(cells, [cells]), newline="")):
        assert [unguarded(cell) for cell in row] == cells
        assert not any(cell.lstrip().startswith(tuple("=+-@")) and not cell.strip()[1:].isdigit() for cell in row)


def test_a_number_stays_a_number_and_a_missing_cell_is_empty():
    assert csv_text("abc", [{"a": -1.5, "b": "=1+1", "d": 0}]) == "a,b,c\n-1.5,'=1+1,\n"


@pytest.mark.parametrize("command", ["pack /dev/zero -o out.csv", "plan /dev/zero", "plan large.json"])
def test_under_a_memory_cap_a_file_that_cannot_fit_is_refused(tmp_path, command):
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(120_000_000)
    done = subprocess.run(
        [sys.executable, "-c", "from lowtide.cli.main import main; raise SystemExit(main())", *command.split()],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2_500_000_000,) * 2),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "larger than the limit of 95.4 MiB" in done.stderr
