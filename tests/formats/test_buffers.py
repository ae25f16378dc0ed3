import csv

import pytest

from lowtide.core.errors import InputError
from lowtide.formats import buffers
from lowtide.formats.buffers import Buffer, Table, read_buffers, write_buffers

HEADER = "id,lower,upper,size\n"
CLEAN = HEADER + "a,0,3,1048576\nb,2,5,4\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_buffers(tmp_path / "in.csv")

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n\n,,,\n"),
        'Buffers, by "size; exported today\n\n' + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        'SIZE, "Buffer ID",Start,End\n"1,048,576",a,0,2\n4.0,b,2,4\n',
        "buffer,begin,upper,size,alignment,offset,gaps,hint\na,0,3,1 048 576,,,,-1\nb,2,5,4,1,,,7\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_buffers(read, content):
    found = [(b.id, b.lower, b.upper, b.size_bytes, b.alignment_bytes, b.offset_bytes) for b in read(content).buffers]
    assert found == [("a", 0, 3, 1048576, 1, None), ("b", 2, 5, 4, 1, None)]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (CLEAN + "c,0,1,-4\n", "line 4: size is -4"),
        (CLEAN + "\nc,3,1,4\n", "line 5: the lifetime is reversed"),
        ("title\n" + CLEAN + "a,0,1,4\n", "line 5: id 'a' is also on line 3"),
        (CLEAN + "c,0,1", "line 4: .*cut off"),
        (CLEAN + 'c,0,1,"10', "line 4: .*cut off"),
        (CLEAN + "c,0,1,1,024\n", "line 4: it has 5 cells"),
        (CLEAN + ",0,1,4\n", "line 4: the id is empty"),
        (CLEAN + "c,0,1,1.000\n", "line 4: size '1.000' is not"),
        (CLEAN + "c,0,1,1.05E+06\n", "line 4: size '1.05E"),
        (CLEAN + f"c,0,1,{2**60}\n", r"line 4: .*limit of 2\^60"),
        (CLEAN.encode() + b"\xe9,0,1,4\n", "line 4 is not UTF-8"),
        (CLEAN + "Total,2,8,1048580\n", "line 4: 'Total' is the sum"),
        ("", "no header"),
        ("id,lower,size\n", "line 1: there is no 'upper' column"),
        ("id,lower,upper,end,size\n", "line 1: column 'end' says the same"),
        ("id,lower,upper,size,alignmnet\n", "rename it to 'alignment'"),
        ("id,lower,upper,size,Fixed offset\n", "rename it to 'offset'"),
        ("id,lower,upper,size,gaps\na,0,9,4,2-3\n", "line 2: gaps are not supported"),
        ("id,lower,upper,size,alignment\na,0,9,4,0\n", "line 2: alignment is 0"),
        ("id,lower,upper,size,alignment,offset\na,0,9,4,8,4\n", "line 2: .*not a multiple"),
    ],
)
def test_a_bad_buffer_file_is_refused_by_name_and_place(read, content, complaint):
    with pytest.raises(InputError, match=rf"in\.csv: .*{complaint}"):
        read(content)


def test_too_many_rows_are_refused_before_any_is_read(read, monkeypatch):
    monkeypatch.setattr(buffers, "MAX_BUFFERS", 100)
    with pytest.raises(InputError, match="limit of 100"):
        read(HEADER + "not a buffer\n" * 200)


def test_a_formula_is_written_as_text_and_read_back_unchanged(tmp_path):
    ids = ["=1+1", "@x", "-2+3", "'=quoted", "-7", "a,b"]
    table = Table(tuple(Buffer(name, 0, 1, 4, notes=("=A1",)) for name in ids), ("remark",))
    write_buffers(tmp_path / "out.csv", table, range(0, 24, 4))
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["id"] for row in rows] == ["'=1+1", "'@x", "'-2+3", "''=quoted", "-7", "a,b"]
    assert rows[0]["remark"] == "'=A1"
    again = read_buffers(tmp_path / "out.csv").buffers
    assert [(b.id, b.notes, b.offset_bytes) for b in again] == [(name, ("=A1",), 4 * at) for at, name in enumerate(ids)]
