"""Buffers with lifetimes, in MiniMalloc's CSV format.

The reader takes a file as spreadsheets and people save it. Whatever it cannot read exactly, it refuses by line.
"""

import csv
import difflib
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from lowtide.core.errors import InputError
from lowtide.formats.files import naming, read_bytes, write_text
from lowtide.formats.sheets import csv_text, unguarded

MAX_BUFFERS = 2_000_000
MAX_NUMBER = 2**60
"""For any time or offset, and for all sizes and alignments together, so that sums fit in 64 bits."""
MAX_TITLE_LINES = 50

_ALIASES = {"buffer": "id", "buffer_id": "id", "start": "lower", "begin": "lower", "align": "alignment"}
_KNOWN = ("id", "lower", "upper", "end", "size", "alignment", "offset", "hint", "gaps")
_DIGITS = re.compile(r"([+-]?[0-9]{1,30})(?:[.,]00?)?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([,.\s_'’])[0-9]{3}(\1[0-9]{3}){0,9}")


@dataclass(frozen=True, slots=True)
class Buffer:
    id: str
    lower: int
    upper: int
    """It lives in [lower, upper)."""
    size_bytes: int
    alignment_bytes: int = 1
    offset_bytes: int | None = None
    """Given if it must stay there."""
    notes: tuple[str, ...] = ()
    """Its cells in the columns that lowtide does not read."""
    line: int = 0


@dataclass(frozen=True)
class Table:
    buffers: tuple[Buffer, ...]
    note_columns: tuple[str, ...] = ()


def read_buffers(path: Path) -> Table:
    content = read_bytes(path)
    with naming(path):
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise InputError(f"line {line} is not UTF-8 text; save the file as CSV UTF-8") from None
        if max(text.count("\n"), text.count("\r")) > MAX_BUFFERS + MAX_TITLE_LINES:
            raise InputError(f"there are more rows than the limit of {MAX_BUFFERS:,}")
        return _table(text)


def write_buffers(path: Path, table: Table, offsets_bytes: Sequence[int]) -> None:
    aligned = any(buffer.alignment_bytes > 1 for buffer in table.buffers)
    rows = (
        (each.id, each.lower, each.upper, each.size_bytes, *[each.alignment_bytes] * aligned, *each.notes, offset)
        for each, offset in zip(table.buffers, offsets_bytes, strict=True)
    )
    columns = ["id", "lower", "upper", "size", *["alignment"] * aligned, *table.note_columns, "offset"]
    write_text(path, csv_text(columns, rows))


def _table(text: str) -> Table:
    lines = io.StringIO(text, newline=None)
    header_line, delimiter, header = _find_header(lines)
    columns, notes = _columns(header, header_line)
    width = max([*columns.values(), *notes]) + 1
    buffers: dict[str, Buffer] = {}
    total_bytes = 0
    for line, cells in _rows(lines, delimiter, header_line):
        try:
            if len(cells) < width:
                raise InputError(f"it has {len(cells)} of {width} cells; is the file cut off?")
            if any(cells[len(header) :]):
                raise InputError(f"it has {len(cells)} cells, and the header has {len(header)}")
            buffer = _buffer({name: cells[at] for name, at in columns.items()}, [cells[at] for at in notes], line)
            if buffer.id in buffers:
                raise InputError(f"id {buffer.id!r} is also on line {buffers[buffer.id].line}")
            total_bytes += buffer.size_bytes + buffer.alignment_bytes
            if total_bytes > MAX_NUMBER:
                raise InputError("the sizes so far add up to more than the limit of 2^60 bytes")
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
        buffers[buffer.id] = buffer
    found = tuple(buffers.values())
    if len(found) > 2 and 2 * found[-1].size_bytes == sum(buffer.size_bytes for buffer in found):
        last = found[-1]
        if re.fullmatch(r"(grand )?(totals?|sum):?", last.id, re.IGNORECASE):
            raise InputError(f"line {last.line}: {last.id!r} is the sum of the rows above; remove it, or rename it")
    return Table(found, tuple(unguarded(header[at]) for at in notes))


def _name(heading: str) -> str:
    name = re.sub(r"[\s_-]+", "_", heading.lower())
    return _ALIASES.get(name, name)


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """The line, delimiter and cells of the first row that names at least three known columns."""
    for line, row in enumerate(islice(lines, MAX_TITLE_LINES), 1):
        for delimiter in ",;\t|":
            cells = [
                cell.strip() for cell in next(csv.reader([row[:10_000]], delimiter=delimiter, skipinitialspace=True))
            ]
            if sum(_name(cell) in _KNOWN for cell in cells) >= 3:
                return line, delimiter, cells
    raise InputError(f"no header such as id,lower,upper,size is in the first {MAX_TITLE_LINES} lines")


def _columns(header: list[str], line: int) -> tuple[dict[str, int], list[int]]:
    """The position of each known column, and of the others."""
    columns: dict[str, int] = {}
    notes = []
    for at, heading in enumerate(header):
        name = _name(heading)
        if name in columns or {name, *columns} >= {"upper", "end"}:
            raise InputError(f"line {line}: column {heading!r} says the same as an earlier column; keep one")
        if name in _KNOWN and name != "hint":
            columns[name] = at
        elif name:
            notes.append(at)
    for at in notes:  # carrying a misspelt constraint along as a note would change the answer
        name, absent = _name(header[at]), [known for known in ("alignment", "offset", "gaps") if known not in columns]
        for near in difflib.get_close_matches(name, absent, 1, 0.75) + [known for known in absent if known in name]:
            raise InputError(f"line {line}: column {header[at]!r} is unknown; rename it to {near!r}, or remove it")
    for name in ("id", "lower", "end" if "end" in columns else "upper", "size"):
        if name not in columns:
            raise InputError(f"line {line}: there is no {name!r} column; the header needs id, lower, upper and size")
    return columns, notes


def _rows(lines: Iterator[str], delimiter: str, header_line: int) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its line."""
    ended = False

    def watched() -> Iterator[str]:
        nonlocal ended
        yield from lines
        ended = True

    reader = csv.reader(watched(), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if ended:
                raise csv.Error("a quote is never closed; is the file cut off?")
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield header_line + reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {header_line + reader.line_num}: {error}") from None


def _buffer(cells: dict[str, str], notes: list[str], line: int) -> Buffer:
    if not cells["id"]:
        raise InputError("the id is empty")
    if cells.get("gaps"):
        raise InputError("gaps are not supported; empty that column to keep each buffer for its whole life")
    lower, size = _number(cells, "lower", -MAX_NUMBER), _number(cells, "size", 0)
    upper = _number(cells, "upper", -MAX_NUMBER) if "upper" in cells else _number(cells, "end", -MAX_NUMBER) + 1
    if upper < lower:
        raise InputError(f"the lifetime is reversed: it begins at {lower} and ends at {cells.get('end', upper)}")
    alignment = _number(cells, "alignment", 1) if cells.get("alignment") else 1
    offset = _number(cells, "offset", 0) if cells.get("offset") else None
    if offset and offset % alignment:
        raise InputError(f"the fixed offset {offset} is not a multiple of the alignment {alignment}")
    return Buffer(unguarded(cells["id"]), lower, upper, size, alignment, offset, tuple(map(unguarded, notes)), line)


def _number(cells: dict[str, str], name: str, least: int) -> int:
    """Digits, perhaps in groups. Not 1.024 or 1,024, which may be fractions, nor 1.05E+06, which has lost digits."""
    cell = cells[name].replace("\N{MINUS SIGN}", "-")
    if plain := _DIGITS.fullmatch(cell):
        number = int(plain[1])
    elif (grouped := _GROUPED.fullmatch(cell)) and (grouped[2] or grouped[1] not in ".,"):
        number = int(cell.replace(grouped[1], ""))
    else:
        raise InputError(f"{name} {cell[:40]!r} is not a plain whole number; write it in digits alone, such as 1024")
    if not least <= number <= MAX_NUMBER:
        raise InputError(f"{name} is {number}; it must be from {'-2^60' if least < 0 else least} to 2^60")
    return number
