import csv

import pytest

from lowtide.cli.main import main
from tests.layouts import GAPPED, Row, optimum, tiling, valid_height


def as_csv(rows):
    return "id,lower,upper,size\n" + "".join(f"b{at},{r.lower},{r.upper},{r.size}\n" for at, r in enumerate(rows))


@pytest.fixture
def run(tmp_path, capsys):
    """Returns the exit code, the offsets if a file was written, and the message."""

    def run(content, *flags):
        source, answer = tmp_path / "in.csv", tmp_path / "out.csv"
        source.write_text(content)
        code = main(["pack", str(source), "-o", str(answer), *map(str, flags)])
        written = csv.DictReader(answer.read_text().splitlines()) if answer.exists() else None
        return code, written and [int(row["offset"]) for row in written], capsys.readouterr().err

    return run


def test_pack_fills_a_capacity_with_no_byte_to_spare(run):
    rows = tiling(0, 40, 1024)
    code, offsets, message = run(as_csv(rows), "--capacity", "1KiB")
    assert (code, valid_height(rows, offsets)) == (0, 1024)
    assert "1,024 bytes (optimal)" in message


def test_pack_honours_alignment_and_fixed_offsets(run):
    rows = [Row(0, 2, 3, 1, 1), Row(0, 2, 2, 8), Row(1, 3, 4), Row(1, 2, 1)]
    _, offsets, _ = run("id,lower,upper,size,alignment,offset\na,0,2,3,,1\nb,0,2,2,8,\nc,1,3,4,,\nd,1,2,1,,\n")
    assert valid_height(rows, offsets) == 10


def test_buffers_with_no_size_or_no_lifetime_conflict_with_nothing(run):
    assert run(as_csv([Row(0, 5, 8), Row(2, 2, 4), Row(0, 5, 0)]))[:2] == (0, [0, 0, 0])


def test_a_file_with_only_a_header_packs_to_nothing(run):
    assert run(as_csv([]), "--capacity", 1)[:2] == (0, [])


@pytest.mark.parametrize("short_by", [1, 2, 5])
def test_no_fit_is_exit_1_and_says_that_it_is_proven(run, short_by):
    code, offsets, message = run(as_csv(GAPPED), "--capacity", optimum(GAPPED) - short_by)
    assert (code, offsets) == (1, None)
    assert "proven" in message


def test_no_fit_in_time_is_exit_1_and_says_that_it_timed_out(run):
    code, offsets, message = run(as_csv(GAPPED), "--capacity", optimum(GAPPED) - 1, "--timeout", 0)
    assert (code, offsets) == (1, None)
    assert "timed out" in message


def test_fixed_offsets_that_overlap_are_exit_2_with_both_lines(run):
    code, _, message = run("id,lower,upper,size,offset\na,0,2,4,0\nb,0,2,4,\nc,1,3,4,2\n")
    assert code == 2
    assert "in.csv: line 4: the fixed offset of 'c' overlaps 'a' on line 2" in message


@pytest.mark.parametrize("capacity", ["lots", ""])
def test_a_capacity_that_is_not_a_size_is_exit_2(run, capacity):
    code, _, message = run(as_csv(GAPPED), "--capacity", capacity)
    assert code == 2
    assert f"capacity {capacity!r}" in message
