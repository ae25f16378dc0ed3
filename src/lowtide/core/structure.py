"""A graph and a plan as arrays of numbers, for passes that run whenever a call is new.

The words and rules are those of `core.graph` and `core.plan`. A structure holds all that follows from a step's path
alone; sizes and costs are vectors beside it. A list for each operator is stored flat, with where each one starts.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowtide.core.graph import Graph

Indices = NDArray[np.int32]
Bytes = NDArray[np.int64]
NONE = -1
ONCE, ORDERED, COMMITS, LARGE_WRITE, READS, MOVABLE = (1 << bit for bit in range(6))
"""An operator is never recomputed; first runs after the `ORDERED` ones that are listed before it; waits for the end of
the step's Python; waits as long as it can; hands values to the Python; or is an update, which may run early."""
RUN, SPILL, FETCH = range(3)


class Structure(NamedTuple):
    read_starts: Indices
    reads: Indices
    result_starts: Indices
    results: Indices
    """An operator's values in new storages come first."""
    overwrites: Indices
    flags: Indices
    storages: Indices
    """By value, as the rest are."""
    sources: Indices
    """The value that it is written over in place."""
    producers: Indices
    is_output: NDArray[np.bool_]


class Schedule(NamedTuple):
    """By instruction."""

    actions: Indices
    indices: Indices
    overlaps: Indices
    workspaces_bytes: Bytes


class ArrayPlan(NamedTuple):
    """Copies are numbered: the initial values, and then the results of each instruction."""

    schedule: Schedule
    offsets: Bytes
    """By copy. `NONE` is outside the arena."""
    workspace_offsets: Bytes
    releases: Bytes
    holes: Mapping[int, tuple[tuple[int, int], ...]]
    peak_bytes: int
    arena_peak_bytes: int | None


def structure_of(graph: Graph, flags: Sequence[int] | int = 0) -> Structure:
    """With these flags beside its own. It loses the orders that only `after` states."""
    sources, producers = np.full((2, len(graph.values)), NONE, np.int32)
    is_output, operators = np.zeros(len(graph.values), np.bool_), graph.operators
    is_output[[value for value in graph.outputs if graph.values[value] not in graph.away]] = True
    producers[list(graph.producers)] = list(graph.producers.values())
    for old, new in chain.from_iterable(each.writes for each in operators):
        sources[new] = old
    return Structure(
        *flat_lists([each.reads for each in operators]),
        *flat_lists([each.results for each in operators]),
        np.array([NONE if each.overwrites is None else each.overwrites for each in operators], np.int32),
        np.array([ONCE * each.once + ORDERED * each.random for each in operators], np.int32)
        | np.array(flags, np.int32),
        np.array(graph.values, np.int32),
        sources,
        producers,
        is_output,
    )


def flat_lists(lists: Sequence[Iterable[int]]) -> tuple[Indices, Indices]:
    """Where each starts, with the end of the last; and their items."""
    own = [tuple(each) for each in lists]
    return starts_of(np.array(list(map(len, own)), np.int32)), np.fromiter(chain.from_iterable(own), np.int32)


def among(members: ArrayLike, count: int) -> NDArray[np.bool_]:
    """For each number below the count, whether it is one of these. `NONE` stands for the last."""
    found = np.zeros(count, np.bool_)
    found[members] = True  # type: ignore[index]
    return found


def starts_of(counts: NDArray[np.integer]) -> Indices:
    starts = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=starts[1:])
    return starts


def expanded(starts: Indices, chosen: Indices) -> tuple[Indices, Indices]:
    """For each item of the chosen lists in turn: the place of its list among them, and its own among all items."""
    counts = starts[chosen + 1] - starts[chosen]
    owners = np.repeat(np.arange(len(chosen), dtype=np.int32), counts)
    return owners, np.arange(len(owners), dtype=np.int32) + (starts[chosen] - starts_of(counts)[:-1])[owners]
