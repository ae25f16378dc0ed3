"""Packing problems for the tests, with a naive validator and a brute-force optimum. A row is one buffer."""

import random
from itertools import combinations
from typing import NamedTuple

from lowtide.solve.pack import FREE, make_problem


class Row(NamedTuple):
    lower: int
    upper: int
    size: int
    alignment: int = 1
    fixed: int = FREE


def problem_of(rows, floor=None):
    return make_problem(*zip(*rows, strict=True), floor=floor)


def together(one, other):
    return one.lower < other.upper and other.lower < one.upper


def valid_height(rows, offsets, floor=()):
    placed = list(zip(rows, map(int, offsets), strict=True))
    for row, offset in placed:
        assert offset >= max(floor[row.lower : row.upper], default=0)
        assert offset % row.alignment == 0
        assert row.fixed in (FREE, offset)
    for (one, at), (other, other_at) in combinations(placed, 2):
        assert not together(one, other) or at + one.size <= other_at or other_at + other.size <= at
    return max([*floor, *(offset + row.size for row, offset in placed)])


def lowest_free(row, placed, floor=()):
    """The lowest offset for this row among the (row, offset) pairs, by trying each in turn."""
    offset = max(floor[row.lower : row.upper], default=0) if row.fixed == FREE else row.fixed
    taken = [(at, at + other.size) for other, at in placed if together(row, other)]
    while offset % row.alignment or any(low < offset + row.size and offset < high for low, high in taken):
        offset += 1
    return offset


def optimum(rows, floor=()):
    """First fit in the order of an optimal layout's offsets is optimal, so try every order with rising offsets."""
    fixed = [(row, row.fixed) for row in rows if row.fixed != FREE]
    best = float("inf")

    def extend(placed, rest, last, height):
        nonlocal best
        if not rest:
            best = min(best, height)
        for at, row in enumerate(rest):
            offset = lowest_free(row, placed, floor)
            if (offset, row) >= last and max(height, offset + row.size) < best:
                extend(
                    [*placed, (row, offset)], rest[:at] + rest[at + 1 :], (offset, row), max(height, offset + row.size)
                )

    extend(
        fixed, [row for row in rows if row.fixed == FREE], (-1,), max([0, *floor, *(at + r.size for r, at in fixed)])
    )
    return best


def random_rows(seed, count, constrained=False):
    """Rows and a floor. If `constrained`, some rows are aligned or fixed, and the floor is uneven."""
    rng, rows = random.Random(seed), []
    moments = count // 2 + 2
    floor = [rng.choice([0, 0, 1, 3]) for _ in range(moments)] if constrained and rng.random() < 0.5 else []
    for _ in range(count):
        lower = rng.randrange(moments)
        row = Row(lower, min(moments, lower + rng.choice([1, 2, 2, 3, moments])), rng.randint(1, 6))
        if constrained:
            row = row._replace(alignment=rng.choice([1, 1, 1, 2, 3, 4]))
            if rng.random() < 0.15:
                pinned = [(other, other.fixed) for other in rows if other.fixed != FREE]
                row = row._replace(fixed=lowest_free(row._replace(fixed=rng.randint(3, 9)), pinned))
        rows.append(row)
    return rows, floor


def tiling(seed, moments, height):
    """Rows that fill `height` exactly at every moment: as time passes, neighbours end and their room is cut anew."""
    rng, rows, stack = random.Random(seed), [], [(0, height)]
    for now in range(1, moments):
        at = rng.randrange(len(stack))
        ended = stack[at : at + rng.randint(1, 3)]
        rows += [Row(born, now, size) for born, size in ended]
        room = sum(size for _, size in ended)
        cuts = sorted({0, room, *(rng.randint(0, room) for _ in range(rng.randint(0, 2)))})
        stack[at : at + len(ended)] = [(now, high - low) for low, high in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    rows += [Row(born, moments, size) for born, size in stack]
    rng.shuffle(rows)
    return rows


GAPPED = [
    Row(*row)
    for row in [(0, 1, 3), (0, 3, 3), (1, 4, 1), (1, 5, 2), (3, 4, 1), (3, 5, 2), (4, 7, 2), (5, 7, 3), (5, 7, 1)]
]
"""Its load is 6 at every moment, but no layout is that low."""
