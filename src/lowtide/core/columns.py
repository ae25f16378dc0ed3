"""Lines up the cells of a table for a terminal."""

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> list[str]:
    """The columns in `left` go to the left, and the rest to the right. A short row's last cell runs on to the right."""
    count = max(map(len, rows), default=0)
    widths = [max(len(row[at]) for row in rows if len(row) == count or at < len(row) - 1) for at in range(count)]

    def padded(cell: str, at: int, row: Sequence[str]) -> str:
        runs_on = at == len(row) - 1 < count - 1
        return cell.ljust(widths[at]) if at in left or runs_on else cell.rjust(widths[at])

    return ["  ".join(padded(cell, at, row) for at, cell in enumerate(row)).rstrip() for row in rows]
