"""Packs the buffers of a CSV file: those with no size or no lifetime too, and with errors that name the line."""

from collections.abc import Sequence

import numpy as np

from lowtide.core.errors import InputError
from lowtide.formats.buffers import Buffer
from lowtide.solve.limits import Limits
from lowtide.solve.pack.first_fit import first_fit
from lowtide.solve.pack.packer import Packing, fit, pack
from lowtide.solve.pack.problem import FREE, Problem, make_problem


def pack_buffers(buffers: Sequence[Buffer], limits: Limits, capacity_bytes: int | None = None) -> Packing:
    """An offset for each buffer. The height is over `capacity_bytes` if no layout within it was found."""
    rows = [
        (b.lower, b.upper, b.size_bytes, b.alignment_bytes, FREE if b.offset_bytes is None else b.offset_bytes)
        for b in buffers
    ]
    lower, upper, size, alignment, fixed = np.array(rows, np.int64).reshape(-1, 5).T
    real = np.flatnonzero((size > 0) & (lower < upper))
    problem = make_problem(lower[real], upper[real], size[real], alignment[real], fixed[real])
    _require_fixed_apart(problem, [buffers[at] for at in real.tolist()])
    offsets = np.maximum(fixed, 0)
    least = int((offsets + size).max(initial=0))
    if capacity_bytes is None or capacity_bytes < least:
        layout = pack(problem, limits if capacity_bytes is None else limits.share(0), least)
    else:
        layout = fit(problem, limits, capacity_bytes)
    offsets[real] = layout.offsets
    return Packing(offsets, max(layout.height, least), max(layout.bound, least), layout.method)


def _require_fixed_apart(problem: Problem, buffers: list[Buffer]) -> None:
    """First fit moves a fixed buffer only if an earlier one is in its place."""
    pinned = np.flatnonzero(problem.fixed != FREE)
    if len(pinned) < 2:
        return
    part = problem.part(pinned)
    moved = np.flatnonzero(first_fit(part, np.arange(len(part))) != part.fixed)
    if len(moved):
        at, tops = moved[0], part.fixed + part.size
        meets = (part.first < part.end[at]) & (part.first[at] < part.end)
        earlier = buffers[pinned[np.argmax(meets & (part.fixed < tops[at]) & (part.fixed[at] < tops))]]
        later = buffers[pinned[at]]
        raise InputError(
            f"line {later.line}: the fixed offset of {later.id!r} overlaps {earlier.id!r} on line {earlier.line} "
            "while both are alive; change or empty one of them"
        )
