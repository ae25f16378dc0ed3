"""The one writer of CSV files. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_FORMULA = re.compile(r"'*\s*(?:[=@]|[+-](?![0-9]+$))")


def csv_text(columns: Sequence[str], rows: Iterable[Sequence[Any] | Mapping[str, Any]]) -> str:
    """A row that is a mapping may lack columns, and have others. None is an empty cell."""
    content = io.StringIO()
    writer = csv.writer(content, lineterminator="\n")
    for row in (columns, *rows):
        cells = map(row.get, columns) if isinstance(row, Mapping) else row
        writer.writerow([_guarded(cell) if isinstance(cell, str) else cell for cell in cells])
    return content.getvalue()


def _guarded(text: str) -> str:
    text = re.sub(r"\r\n?", "\n", text)  # a lone carriage return would not be quoted, and would start a row
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(cell: str) -> str:
    """The text that a cell was written from."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
