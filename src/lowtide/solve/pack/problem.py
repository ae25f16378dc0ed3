"""A packing problem in the form that the kernels read: 64-bit integers, with time cut into sections.

A section is a moment at which the load is at a local peak. Two buffers are alive together exactly when they share a
section, so all other moments can be dropped.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
FREE = -1
"""In `fixed`: the packer chooses this offset."""


@dataclass(frozen=True, eq=False)
class Problem:
    first: Ints
    end: Ints
    """A buffer lives in sections [first, end), which is never empty."""
    size: Ints
    """Above zero."""
    alignment: Ints
    fixed: Ints
    floor: Ints
    """For each section, the lowest offset that may be used."""

    def __len__(self) -> int:
        return len(self.size)

    def total(self, amounts: Ints) -> Ints:
        """For each section, the sum of the amounts of the buffers that live in it."""
        change = np.zeros(len(self.floor) + 1, np.int64)
        np.add.at(change, self.first, amounts)
        np.subtract.at(change, self.end, amounts)
        return np.cumsum(change[:-1])

    def highest(self, levels: Ints) -> Ints:
        """For each buffer, the highest level among its sections. A sparse table, one row at a time: O(n log n)."""
        found = np.zeros(len(self), np.int64)
        widths, reach = self.end - self.first, 1
        while (wide := widths >= reach).any():
            found[wide] = np.maximum(levels[self.first[wide]], levels[self.end[wide] - reach])
            levels = np.maximum(levels[:-reach], levels[reach:])
            reach *= 2
        return found

    def skyline(self, tops: Ints) -> Ints:
        """For each section, the highest top among its buffers, or zero. The same table, filled downward."""
        powers = np.frexp(self.end - self.first)[1] - 1
        levels = np.zeros(len(self.floor), np.int64)
        for power in range(int(powers.max(initial=0)), -1, -1):
            reach, chosen = 1 << power, powers == power
            levels[reach:] = np.maximum(levels[reach:], levels[:-reach])
            np.maximum.at(levels, self.first[chosen], tops[chosen])
            np.maximum.at(levels, self.end[chosen] - reach, tops[chosen])
        return levels

    @cached_property
    def load(self) -> Ints:
        """For each section, its floor plus all that lives in it."""
        return self.floor + self.total(self.size)

    @cached_property
    def lowest(self) -> Ints:
        """For each buffer, its offset if it were alone."""
        aligned = -(-self.highest(self.floor) // self.alignment) * self.alignment
        return np.where(self.fixed == FREE, aligned, self.fixed)

    @cached_property
    def bound(self) -> int:
        """No layout is lower."""
        return int(max(self.load.max(initial=0), (self.lowest + self.size).max(initial=0)))

    @cached_property
    def grain(self) -> int:
        """Some lowest layout has only multiples of this as offsets."""
        steps = [self.size, self.floor, self.fixed[self.fixed != FREE]]
        grain = int(np.gcd.reduce(np.concatenate(steps))) or 1
        return int(np.gcd.reduce(self.alignment[grain % self.alignment != 0], initial=grain))

    def height(self, offsets: Ints) -> int:
        return int(max((offsets + self.size).max(initial=0), self.floor.max(initial=0)))

    def part(self, members: Ints, floor: Ints | None = None) -> "Problem":
        """These buffers alone, over this floor."""
        columns = self.first, self.end, self.size, self.alignment, self.fixed
        first, end, size, alignment, fixed = (column[members] for column in columns)
        return make_problem(first, end, size, alignment, fixed, self.floor if floor is None else floor)


def make_problem(
    lower: ArrayLike,
    upper: ArrayLike,
    size: ArrayLike,
    alignment: ArrayLike = 1,
    fixed: ArrayLike = FREE,
    floor: ArrayLike | None = None,
) -> Problem:
    """Buffers that live in [lower, upper), none of them empty. `floor` is indexed by time, from zero.

    Fixed buffers must not overlap each other or the floor.
    """
    lower, upper, size, alignment, fixed = (
        np.array(column, np.int64) for column in np.broadcast_arrays(lower, upper, size, alignment, fixed)
    )
    levels = np.zeros(0, np.int64) if floor is None else np.asarray(floor, np.int64)
    change = np.diff(levels, prepend=0, append=0)
    rises = np.sort(np.append(lower, np.flatnonzero(change > 0)))
    falls = np.sort(np.append(upper, np.flatnonzero(change < 0)))
    moments = rises[np.searchsorted(rises, falls) - 1]  # the last rise before each fall
    moments = moments[np.diff(moments, prepend=moments[:1] - 1) > 0]
    first, end = np.searchsorted(moments, lower), np.searchsorted(moments, upper)
    return Problem(first, end, size, alignment, fixed, np.append(levels, 0)[moments.clip(0, len(levels))])
