"""The checker for quick plans, which only run operators. It holds them to the rules of `core.check`, on arrays.

It shares no code with the solvers, and trusts nothing of theirs.
"""

import numpy as np

from lowtide.compiled import kernel
from lowtide.core.errors import PlanError
from lowtide.core.structure import COMMITS, NONE, ONCE, ORDERED, READS, ArrayPlan, Bytes, Indices, Structure

_FAULTS = (
    "",
    "it needs a value that has not been made, or was destroyed in place",
    "its operator has a side effect, and runs twice",
    "its operator first runs out of turn",
    "its workspace is too small, or has no offset",
    "an operator never runs, or an output is missing",
    "a result has another offset than the value that it is written over",
    "a tensor that outlasts the step is in the arena",
    "it releases arena pages that are in use",
    "a tensor is not aligned, or overlaps another in the arena",
)
_MISSING, _TWICE, _OUT_OF_TURN, _WORKSPACE, _UNFINISHED, _MOVED, _OUTLASTS, _RELEASED, _OVERLAP = range(1, 10)


def check_arrays(
    structure: Structure,
    sizes_bytes: Bytes,
    workspaces_bytes: Bytes,
    plan: ArrayPlan,
    unit_bytes: int,
    limit_bytes: int | None,
) -> None:
    """Raise `PlanError` with the first fault. `workspaces_bytes` are what each operator needs."""
    runs, given_bytes, count = plan.schedule.indices, plan.schedule.workspaces_bytes, len(structure.flags)
    if plan.schedule.actions.any() or plan.holes or not ((runs >= 0) & (runs < count)).all():
        raise PlanError("a quick plan may only run operators of its graph")
    copy_count = np.count_nonzero(structure.producers == NONE) + np.diff(structure.result_starts)[runs].sum()
    if len(plan.offsets) != copy_count or {len(plan.workspace_offsets), len(plan.releases), len(given_bytes)} != {
        len(runs)
    }:
        raise PlanError("the plan does not have one offset for each tensor")
    lacking = given_bytes < workspaces_bytes[runs]
    lacking |= (plan.arena_peak_bytes is not None) & (given_bytes > 0) & (plan.workspace_offsets == NONE)
    copies = np.empty((4, copy_count), np.int64)
    fault, moment = (_WORKSPACE, lacking.argmax()) if lacking.any() else _replay(structure, sizes_bytes, runs, copies)
    if not fault:
        addresses = plan.offsets, given_bytes, plan.workspace_offsets, plan.releases
        fault, moment, peak_bytes, promise_bytes = _account(copies, *addresses, unit_bytes)
    if fault:
        raise PlanError(f"instruction {moment}: {_FAULTS[fault]}")
    if plan.peak_bytes != peak_bytes or plan.arena_peak_bytes not in (None, promise_bytes):
        raise PlanError(
            f"the plan claims other bytes than its peak of {peak_bytes:,} and its promise of {promise_bytes:,}"
        )
    if limit_bytes is not None and promise_bytes > limit_bytes:
        raise PlanError(f"the plan needs {promise_bytes:,} bytes, over the budget of {limit_bytes:,}")


@kernel
def _replay(graph: Structure, sizes_bytes: Bytes, runs: Indices, copies: Bytes) -> tuple[int, int]:
    """For each copy: its size, its birth, its last use, and the copy whose bytes it takes."""
    sizes, born, used, parents = copies[0], copies[1], copies[2], copies[3]
    resident, has_run = np.full(len(graph.storages), NONE), np.zeros(len(graph.flags), np.bool_)
    is_in_place, count, next_ordered, has_committed = np.zeros(len(sizes), np.bool_), 0, 0, False
    for value in range(len(resident)):
        if graph.producers[value] == NONE:
            sizes[count], born[count], used[count], parents[count] = sizes_bytes[graph.storages[value]], -1, -1, NONE
            resident[value], count = count, count + 1
    for now in range(len(runs)):
        index, flags = runs[now], graph.flags[runs[now]]
        if has_run[index] and flags & ONCE:
            return _TWICE, now
        if not has_run[index] and flags & ORDERED:
            while not graph.flags[next_ordered] & ORDERED:
                next_ordered += 1
            if next_ordered != index or (flags & READS and has_committed):
                return _OUT_OF_TURN, now
            next_ordered += 1
        has_run[index], has_committed = True, has_committed or flags & COMMITS != 0
        for value in graph.reads[graph.read_starts[index] : graph.read_starts[index + 1]]:
            if resident[value] == NONE:
                return _MISSING, now
            used[resident[value]] = now
        for value in graph.results[graph.result_starts[index] : graph.result_starts[index + 1]]:
            old, donor = graph.sources[value], graph.overwrites[index]
            sizes[count], born[count], used[count] = sizes_bytes[graph.storages[value]], now, now
            parents[count] = resident[old] if old != NONE else resident[donor] if donor != NONE else NONE
            if old != NONE:
                is_in_place[count], resident[old] = True, NONE
            resident[value], count = count, count + 1
    for value in range(len(resident)):
        if graph.is_output[value]:
            if resident[value] == NONE:
                return _UNFINISHED, len(runs)
            used[resident[value]] = len(runs)
    for copy in range(count):
        if parents[copy] != NONE and not is_in_place[copy] and used[parents[copy]] != born[copy]:
            parents[copy] = NONE
    return 0 if has_run.all() else _UNFINISHED, len(runs)


@kernel
def _account(
    copies: Bytes, offsets: Bytes, workspaces: Bytes, workspace_offsets: Bytes, releases: Bytes, unit: int
) -> tuple[int, int, int, int]:
    """A fault and its moment; the peak of live bytes; and that of the resident arena plus all that is outside it."""
    sizes, born, used, parents, end = copies[0], copies[1], copies[2], copies[3], len(releases)
    is_replaced = np.zeros(len(sizes), np.bool_)
    for copy in range(len(sizes)):
        if parents[copy] != NONE:
            is_replaced[parents[copy]] = True
            if offsets[copy] != offsets[parents[copy]]:
                return _MOVED, born[copy], 0, 0
        if offsets[copy] != NONE and (used[copy] == end or born[copy] < 0):
            return _OUTLASTS, born[copy], 0, 0
    dying, next_dying = np.full(end + 2, NONE), np.full(len(sizes), NONE)
    for copy in range(len(sizes)):
        if not is_replaced[copy]:
            next_dying[copy], dying[used[copy] + 1] = dying[used[copy] + 1], copy

    starts, stops = np.empty(len(sizes) + 1, np.int64), np.empty(len(sizes) + 1, np.int64)  # in the arena, in order
    moments = np.empty((end + 2, 3), np.int64)
    held = live = outside = peak = top = copy = 0
    ceiling = 2**62  # the lowest release so far: only pages below it can remain from the previous call
    for now in range(-1, end + 1):
        is_instruction = 0 <= now < end
        if is_instruction and releases[now] != NONE:
            if releases[now] < (stops[held - 1] if held else 0):
                return _RELEASED, now, 0, 0
            top, ceiling = min(top, releases[now]), min(ceiling, releases[now])
        workspace = workspaces[now] if is_instruction else 0
        while True:  # each copy that is born now, and then the workspace, which nothing else can meet
            is_copy = copy < len(sizes) and born[copy] == now
            size = sizes[copy] * (parents[copy] == NONE) if is_copy else workspace
            offset = offsets[copy] if is_copy else workspace_offsets[now] if size else NONE
            live += size
            if offset == NONE:
                outside += size
            elif size:
                at = np.searchsorted(starts[:held], offset)
                if (
                    offset < 0
                    or offset % unit
                    or (at and stops[at - 1] > offset)
                    or (at < held and starts[at] < offset + size)
                ):
                    return _OVERLAP, now, 0, 0
                top = max(top, offset + size)
                if is_copy:
                    for other in range(held, at, -1):
                        starts[other], stops[other] = starts[other - 1], stops[other - 1]
                    starts[at], stops[at], held = offset, offset + size, held + 1
            if not is_copy:
                break
            copy += 1
        peak = max(peak, live)
        moments[now + 1, 0], moments[now + 1, 1], moments[now + 1, 2] = outside, top, ceiling
        live, outside, gone = live - workspace, outside - workspace * (offset == NONE), dying[now + 1]
        while gone != NONE:
            live -= sizes[gone]
            if offsets[gone] == NONE:
                outside -= sizes[gone]
            elif sizes[gone]:
                held -= 1
                for other in range(np.searchsorted(starts[: held + 1], offsets[gone]), held):
                    starts[other], stops[other] = starts[other + 1], stops[other + 1]
            gone = next_dying[gone]
    promise = 0
    for now in range(end + 2):
        promise = max(promise, moments[now, 0] + max(moments[now, 1], min(top, moments[now, 2])))
    return 0, 0, peak, promise
