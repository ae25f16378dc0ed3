"""The records that the search's kernels share.

A task is something a plan may do: run an operator, spill or fetch. A run is one occurrence of a task, and an event
is one run's use of one value. Each value keeps its events in a ring, in the order of the sequence. Memory and
validity then follow from neighbours alone: a value is resident between two events exactly when the second reads it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lowtide.compiled import kernel_inline

F = TypeVar("F", bound=Callable[..., Any])

# Kinds of event. From READ on they need the value; after VOID and DESTROY there is none to read.
VOID, MAKE, READ, DONATE, DESTROY = range(5)

SOURCE, SINK, FIRST_OPERATOR = range(3)
"""The task that makes the initial values, the one that reads the outputs, and the task of operator 0."""
NONE = 0
"""No task or run: the source is never added, and run 0 only marks a bucket."""
KEY_BITS = 40
"""A run's key orders it in the sequence. The bits above these number its bucket."""
RUNS_PER_BUCKET = 6

# Numba compiles a kernel again for each type of argument, literals included. These casts keep that to one.
wide: Any = np.int64
flag: Any = np.bool_


def _record(**fields: str) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


TASK = _record(time="f8", own_bytes="i8", first_use="i4", use_count="i4", fewest="i4", most="i4", runs="i4", spare="u4")
USE = _record(value="u4", kind="u1")
VALUE = _record(size_bytes="i8", maker="u4", fetcher="u4", orders="?")
"""A value that `orders` has no bytes: it only holds one first run before another."""
EVENT = _record(key="i8", prev="u4", next="u4", run="u4", value="u4", kind="u1")
"""Event v, a VOID, heads the ring of value v."""
RUN = _record(
    key="i8",
    own_bytes="i8",  # resident only while it runs
    change_bytes="i8",  # what it adds to the bytes carried on to the next run
    saved_own_bytes="i8",
    saved_change_bytes="i8",
    prev="u4",
    next="u4",
    task="u4",
    first_event="i4",
    end_event="i4",
    active="?",
    touched="?",
    fresh="?",  # added by the move in hand
    suspect="?",  # it lost a reader, and may now be useless
)
"""Run b marks the start of bucket b, and is no task."""
NODE = _record(change_bytes="i8", high_bytes="i8", low_bytes="i8", sum_bytes="f8", width="f8")
"""A span of buckets: its net change, and the highest, lowest and sum of its buckets' peaks, from its own start."""
STATUS = _record(
    random="u8",
    budget_bytes="i8",
    buckets="i8",
    length="i8",
    run_count="i8",
    event_count="i8",
    end_key="i8",
    time="f8",
    # The move in hand.
    faults="i8",
    added_time="f8",
    added_area="f8",
    edit_count="i8",
    touched_count="i8",
    suspect_count="i8",
    dirty_count="i8",
)


class SequenceState(NamedTuple):
    status: np.ndarray
    tasks: np.ndarray
    uses: np.ndarray
    values: np.ndarray
    events: np.ndarray
    runs: np.ndarray
    nodes: np.ndarray
    saved_nodes: np.ndarray
    is_dirty: np.ndarray
    dirty: np.ndarray
    edits: np.ndarray
    """Runs added by the move in hand, and the negatives of those removed."""
    touched: np.ndarray
    suspects: np.ndarray
    pending: np.ndarray


def new_state(
    tasks: np.ndarray, uses: np.ndarray, values: np.ndarray, room: int, event_room: int, seed: int
) -> SequenceState:
    """An empty state with room for this many runs and events."""
    buckets = 2 * (room // RUNS_PER_BUCKET + 1)
    status = np.zeros(1, STATUS)
    status["random"] = np.random.SeedSequence(seed).generate_state(1, np.uint64) | np.uint64(1)
    run_room = room + buckets + 1
    return SequenceState(
        status,
        tasks.copy(),
        uses,
        values,
        events=np.zeros(len(values) + event_room, EVENT),
        runs=np.zeros(run_room, RUN),
        nodes=np.zeros(2 * buckets, NODE),
        saved_nodes=np.zeros(2 * buckets, NODE),
        is_dirty=np.zeros(2 * buckets, np.bool_),
        dirty=np.zeros(2 * buckets, np.uint32),
        edits=np.zeros(2 * run_room, np.int32),
        touched=np.zeros(run_room, np.uint32),
        suspects=np.zeros(run_room, np.uint32),
        pending=np.zeros(event_room, np.uint32),
    )


@kernel_inline
def uniform(state: SequenceState) -> float:
    """A number in [0, 1), from Marsaglia's xorshift generator."""
    bits = state.status[0].random
    bits ^= bits << np.uint64(13)
    bits ^= bits >> np.uint64(7)
    bits ^= bits << np.uint64(17)
    state.status[0].random = bits
    return wide(bits >> np.uint64(11)) * 2.0**-53
