"""What the arena's allocator is told before each kernel of a plan, as one table."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from lowtide.core.costs import Request
from lowtide.core.structure import NONE, RUN, ArrayPlan, Bytes, Indices, expanded, starts_of
from lowtide.device.arena import LAST_ROW, SYSTEM
from lowtide.ir.calls import KernelCall
from lowtide.planning.flat import FlatGraph
from lowtide.solve.quick.lifetimes import Lifetimes

_SIZE, _HOME, _OFFSET, _AS_LARGE_AS, _MOST = range(5)
"""Of a request. Its home is a result, or else the workspace. It may be as large as a result in every call."""


def scripts_of(
    graph: FlatGraph, plan: ArrayPlan, lives: Lifetimes, overwrites: np.ndarray
) -> tuple[Bytes, Indices, Indices]:
    """Their rows; by instruction, the first of its own, if it has any; and `Table.sized`."""
    count, runs = len(overwrites), np.flatnonzero(plan.schedule.actions == RUN).astype(np.int32)
    if plan.arena_peak_bytes is None:
        return np.array([LAST_ROW], np.int64), np.full(count, NONE, np.int32), np.zeros((0, 3), np.int32)
    by_kind = [
        _requests(cost.requests, made_bytes) for cost, made_bytes in zip(graph.costs, _made_bytes(graph), strict=True)
    ]
    owners, places = expanded(
        starts_of(np.array(list(map(len, by_kind)), np.int32)), graph.kinds[plan.schedule.indices[runs]]
    )
    asked, moments = np.concatenate([np.zeros((0, 5), np.int64), *by_kind])[places], runs[owners]
    is_kept = ~overwrites[moments] | (asked[:, _HOME] == NONE)
    asked, moments = asked[is_kept], moments[is_kept]
    in_results = np.append(plan.offsets, NONE)[lives.copy_starts[moments] + asked[:, _HOME]]
    starts = np.where(asked[:, _HOME] == NONE, plan.workspace_offsets[moments], in_results)
    offsets = np.where((starts == NONE) | (asked[:, _OFFSET] == NONE), SYSTEM, starts + asked[:, _OFFSET])
    is_armed = np.zeros(count, np.bool_)
    is_armed[moments[(offsets != SYSTEM) & (asked[:, _SIZE] > 0)]] = True
    asked, offsets, moments = (column[is_armed[moments]] for column in (asked, offsets, moments))
    firsts = starts_of(np.bincount(moments, minlength=count) + is_armed)
    rows = np.arange(len(moments)) + (np.cumsum(is_armed) - 1)[moments]
    scripts = np.tile(np.array(LAST_ROW, np.int64), (firsts[-1] + 1, 1))
    scripts[rows] = np.stack([asked[:, _SIZE], offsets, asked[:, _MOST]], axis=1)
    sized = np.stack([moments, asked[:, _AS_LARGE_AS], rows], axis=1)[asked[:, _AS_LARGE_AS] != NONE]
    return scripts, np.where(is_armed, firsts[:-1], NONE).astype(np.int32), sized.astype(np.int32)


def _made_bytes(graph: FlatGraph) -> list[tuple[int, ...]]:
    """By kind, for kernels."""
    structure, examples = graph.structure, np.zeros(len(graph.examples), np.int32)
    examples[graph.kinds] = np.arange(len(graph.kinds))
    sizes_bytes, starts = (
        graph.sizes_bytes[structure.storages[structure.results]].tolist(),
        structure.result_starts[examples].tolist(),
    )
    counts = [len(each.makes) * isinstance(each.call, KernelCall) for each in graph.examples]
    return [tuple(sizes_bytes[start : start + count]) for start, count in zip(starts, counts, strict=True)]


@lru_cache(maxsize=1024)
def _requests(requests: Sequence[Request], made_bytes: tuple[int, ...]) -> Bytes:
    """One that is no result also serves a smaller size that nothing else expects."""
    requests = requests or [Request(size_bytes, at) for at, size_bytes in enumerate(made_bytes)]
    results = set({each.result: at for at, each in enumerate(requests) if each.result is not None}.values())
    slots, rows = {size_bytes: at for at, size_bytes in enumerate(made_bytes)}, []
    for at, each in enumerate(requests):
        is_own, home = at in results and each.size_bytes in slots, NONE if each.result is None else each.result
        offset = NONE if each.offset_bytes is None else each.offset_bytes
        rows.append(
            (
                each.size_bytes,
                home,
                offset,
                home if is_own else slots.get(each.size_bytes, NONE),
                each.size_bytes * (not is_own),
            )
        )
    return np.array(rows, np.int64).reshape(-1, 5)
