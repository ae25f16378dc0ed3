"""The nodes that one segment has issued, as two arrays of numbers. capture/trail.h writes the same.

A *node* is one piece of work that the step's Python issued. Storages are numbered in order of first use, so two calls
have the same `codes` exactly if they issued the same work, apart from its sizes. Those codes are their *path*:

    root, and for each node: its form, the number of its first new storage, and a code for each operand

An operand's code is its storage's number times `ROLES`, plus its roles. `rows` has the rest, by the node's position.
"""

import numpy as np
from numpy.typing import NDArray

from lowtide.core.structure import expanded

BASE, STATISTICS, WRITTEN, UNUSED, ROLES = 1, 2, 4, 8, 16
"""An operand has the layout that its storage was made or first used with; is a batch norm's running statistics, which
it writes though no result depends on them; is written in place; or is left out of the path."""
END, FORM, SIZES, COEFFICIENTS, SHAPE, MAKE_COUNT, FLAGS, AUTOGRAD_NODE, PLACE, COLUMNS = range(10)
"""`END` is where a node's codes end. Its `SHAPE` is its form and sizes, without the offsets of its operands."""
HAS_EFFECTS, BACKWARD, WRITES_OUTSIDE = 1, 2, 4
AUTOGRAD_MASK = 2**31 - 1
HEADER = 2
"""How many of a node's codes come before its operands."""

Numbers = NDArray[np.int32]


class Trail:
    """Row zero is the root's. `codes` and `rows` are replaced as it grows, and what they held never changes."""

    def __init__(self, root: int) -> None:
        self.codes = self._all_codes = np.array([root], np.int32)
        self.rows = self._all_rows = np.zeros((1, COLUMNS), np.int32)
        self.rows[0, END] = 1

    def __len__(self) -> int:
        """How many nodes it has."""
        return len(self.rows) - 1

    def extend(self, codes: Numbers, rows: Numbers) -> None:
        self._all_codes, self.codes = _appended(self._all_codes, len(self.codes), codes)
        self._all_rows, self.rows = _appended(self._all_rows, len(self.rows), rows.reshape(-1, COLUMNS))

    def copy(self) -> "Trail":
        copy = Trail(0)
        copy.codes = copy._all_codes = self.codes.copy()
        copy.rows = copy._all_rows = self.rows.copy()
        return copy

    def operand_codes(self, position: int) -> Numbers:
        return self.codes[self.rows[position - 1, END] + HEADER : self.rows[position, END]]

    def operands(self, position: int) -> list[int]:
        """The number of each one's storage."""
        return (self.operand_codes(position) // ROLES).tolist()

    def codes_of(self, positions: Numbers) -> Numbers:
        """Those of these nodes' operands."""
        starts = np.stack([self.rows[:-1, END] + HEADER, self.rows[1:, END]], axis=1).ravel()
        return self.codes[expanded(starts, 2 * (positions - 1))[1]]

    def made(self, position: int) -> range:
        first = int(self.codes[self.rows[position - 1, END] + 1])
        return range(first, first + int(self.rows[position, MAKE_COUNT]))

    def begins_with(self, other: "Trail") -> bool:
        count, own = len(other.codes), self.rows[: len(other.rows)]
        is_as_long = len(own) == len(other.rows) and own[-1, END] == count
        return bool(is_as_long and own[-1, FORM] == other.rows[-1, FORM] and (self.codes[:count] == other.codes).all())

    def shared_count(self, other: "Trail") -> int:
        """How many nodes both paths begin with."""
        count = min(len(self.codes), len(other.codes))
        first = np.append(self.codes[:count] != other.codes[:count], True).argmax()
        return max(0, int(np.searchsorted(self.rows[:, END], first, "right")) - 1)


def _appended(buffer: Numbers, used: int, new: Numbers) -> tuple[Numbers, Numbers]:
    if used + len(new) > len(buffer):
        buffer, old = np.empty((2 * (used + len(new)), *buffer.shape[1:]), np.int32), buffer
        buffer[:used] = old[:used]
    buffer[used : used + len(new)] = new
    return buffer, buffer[: used + len(new)]
