"""`core.simulate.blocks` for arrays: when each copy of each value lives. One pass over the instructions."""

from typing import NamedTuple

import numpy as np

from lowtide.compiled import kernel
from lowtide.core.structure import FETCH, NONE, RUN, Bytes, Indices, Schedule, Structure, starts_of


class Lifetimes(NamedTuple):
    copy_starts: Indices
    """By instruction, its first result. The initial values come before those."""
    read_starts: Indices
    read_copies: Indices
    values: Indices
    """By copy, as the rest are."""
    born: Indices
    last: Indices
    """For the first copy in a block, the last moment of the whole block."""
    blocks: Indices
    """The first copy in its block. In-place writes and overwrites continue one."""
    latest: Indices
    """By value, its last copy."""

    @property
    def heads(self) -> Indices:
        return np.flatnonzero(self.blocks == np.arange(len(self.blocks))).astype(np.int32)


def lifetimes(structure: Structure, schedule: Schedule) -> Lifetimes:
    runs = schedule.actions == RUN
    result_counts, read_counts = (schedule.actions == FETCH).astype(np.int32), (~runs).astype(np.int32)
    read_counts -= result_counts
    result_counts[runs] = np.diff(structure.result_starts)[schedule.indices[runs]]
    read_counts[runs] = np.diff(structure.read_starts)[schedule.indices[runs]]
    copy_starts, read_starts = starts_of(result_counts), starts_of(read_counts)
    copy_starts += np.count_nonzero(structure.producers == NONE)
    by_copy, latest = np.empty((4, copy_starts[-1]), np.int32), np.empty(len(structure.storages), np.int32)
    found = Lifetimes(copy_starts, read_starts, np.empty(read_starts[-1], np.int32), *by_copy, latest)  # type: ignore[call-arg]
    _walk(structure, schedule, found)
    return found


def live_bytes(first: Indices, last: Indices, sizes_bytes: Bytes, count: int) -> Bytes:
    """At moments -1 through `count`: moment m is at position m + 1."""
    change = np.zeros(count + 3, np.int64)
    np.add.at(change, first + 1, sizes_bytes)
    np.subtract.at(change, last + 2, sizes_bytes)
    return np.cumsum(change[:-1])


@kernel
def _walk(graph: Structure, schedule: Schedule, found: Lifetimes) -> None:
    values, born, last, blocks, latest = found.values, found.born, found.last, found.blocks, found.latest
    count, made, read = len(schedule.actions), 0, 0
    is_forced = np.zeros(len(values), np.bool_)
    for value in range(len(latest)):
        if graph.producers[value] == NONE:
            values[made], born[made], last[made], blocks[made], latest[value] = value, -1, -1, made, made
            made += 1
    for moment in range(count):
        index = schedule.indices[moment]
        if schedule.actions[moment] == FETCH:
            values[made], born[made], last[made], blocks[made], latest[index] = index, moment, moment, made, made
            made += 1
        elif schedule.actions[moment] != RUN:
            found.read_copies[read] = copy = latest[index]
            last[copy], read = max(last[copy], moment + schedule.overlaps[moment]), read + 1
        else:
            for value in graph.reads[graph.read_starts[index] : graph.read_starts[index + 1]]:
                found.read_copies[read] = copy = latest[value]
                last[copy], read = max(last[copy], moment), read + 1
            for value in graph.results[graph.result_starts[index] : graph.result_starts[index + 1]]:
                is_forced[made] = graph.sources[value] != NONE
                old = graph.sources[value] if is_forced[made] else graph.overwrites[index]
                values[made], born[made], last[made], blocks[made] = (
                    value,
                    moment,
                    moment,
                    made if old == NONE else latest[old],
                )
                latest[value], made = made, made + 1
    for value in range(len(latest)):
        if graph.is_output[value]:
            last[latest[value]] = count
    for copy in range(made):  # until here, `blocks` has the copy whose bytes it may take
        if not is_forced[copy] and last[blocks[copy]] != born[copy]:
            blocks[copy] = copy
    for copy in range(made):
        blocks[copy] = blocks[blocks[copy]]
        last[blocks[copy]] = last[copy]
