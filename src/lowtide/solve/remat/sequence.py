"""Adds runs to the sequence and removes them, with undo.

A move may pass through invalid sequences: `faults` counts the broken rules, and only a move that ends with none is
kept. A removed run or event keeps its own links, so undoing in reverse order needs no search (Knuth's dancing links).
"""

import numpy as np

from lowtide.compiled import kernel_inline, kernel_part
from lowtide.solve.remat.state import (
    DESTROY,
    DONATE,
    KEY_BITS,
    MAKE,
    NONE,
    READ,
    RUNS_PER_BUCKET,
    VOID,
    SequenceState,
    flag,
    wide,
)
from lowtide.solve.remat.tree import measure

_KEY_STEP = 1 << (KEY_BITS - 12)
"""Runs packed side by side are this far apart, which leaves keys both for long chains and between their runs."""


@kernel_inline
def is_gone(kind: int) -> bool:
    """Whether the value cannot be read after an event of this kind."""
    return (kind == VOID) | (kind == DESTROY)


@kernel_inline
def key_before(state: SequenceState, index: int) -> int:
    run = state.runs[index]
    return run.key - min(_KEY_STEP, (run.key - state.runs[run.prev].key) >> 1)


@kernel_inline
def key_after(state: SequenceState, index: int) -> int:
    run = state.runs[index]
    return run.key + min(_KEY_STEP, (state.runs[run.next].key - run.key) >> 1)


@kernel_inline
def _touch(state: SequenceState, index: int) -> None:
    run, status = state.runs[index], state.status[0]
    if not run.touched:
        run.touched, run.saved_own_bytes, run.saved_change_bytes = True, run.own_bytes, run.change_bytes
        state.touched[status.touched_count] = index
        status.touched_count += 1


@kernel_inline
def _suspect(state: SequenceState, index: int) -> None:
    if not state.runs[index].suspect:
        state.runs[index].suspect = True
        state.suspects[state.status[0].suspect_count] = index
        state.status[0].suspect_count += 1


@kernel_inline
def _count_pair(state: SequenceState, first: int, second: int, size_bytes: int, sign: int) -> None:
    """Count, or with a negative sign take back, what follows from two events being neighbours."""
    earlier, later, status = state.events[first], state.events[second], state.status[0]
    if later.kind < READ:
        if earlier.kind == DONATE:
            _touch(state, earlier.run)
            state.runs[earlier.run].own_bytes -= sign * size_bytes
    elif is_gone(earlier.kind):
        status.faults += sign
    else:
        _touch(state, earlier.run)
        _touch(state, later.run)
        state.runs[earlier.run].change_bytes += sign * size_bytes
        state.runs[later.run].change_bytes -= sign * size_bytes
        status.added_area += float(sign * size_bytes) * (later.key - earlier.key)
        if sign < 0 and earlier.kind == MAKE:
            _suspect(state, earlier.run)


@kernel_part
def _count_run(state: SequenceState, index: int, sign: int) -> None:
    """Count or take back all that a run contributes, given its events' neighbours."""
    run, status = state.runs[index], state.status[0]
    task = state.tasks[run.task]
    _touch(state, index)
    for at in range(run.first_event, run.end_event):
        event = state.events[at]
        inside_a_lifetime = state.events[event.next].kind >= READ and not is_gone(state.events[event.prev].kind)
        if not (inside_a_lifetime and READ <= event.kind <= DONATE):
            size_bytes = state.values[event.value].size_bytes
            _count_pair(state, event.prev, event.next, size_bytes, -sign)
            _count_pair(state, event.prev, at, size_bytes, sign)
            _count_pair(state, at, event.next, size_bytes, sign)
    status.faults += sign * (task.runs + max(sign, 0) > task.most)
    status.added_time += sign * task.time
    state.edits[status.edit_count] = sign * index
    status.edit_count += 1


@kernel_inline
def _link(state: SequenceState, index: int) -> None:
    run = state.runs[index]
    state.runs[run.prev].next = state.runs[run.next].prev = index
    for at in range(run.first_event, run.end_event):
        state.events[state.events[at].prev].next = state.events[state.events[at].next].prev = at
    run.active = True
    state.tasks[run.task].runs += 1
    state.status[0].length += 1


@kernel_inline
def _unlink(state: SequenceState, index: int) -> None:
    run = state.runs[index]
    state.runs[run.prev].next, state.runs[run.next].prev = run.next, run.prev
    for at in range(run.first_event, run.end_event):
        event = state.events[at]
        state.events[event.prev].next, state.events[event.next].prev = event.next, event.prev
    run.active = False
    state.tasks[run.task].runs -= 1
    state.status[0].length -= 1


@kernel_inline
def _allocate(state: SequenceState, task_index: int) -> int:
    """An unlinked run of the task, with its events; NONE if there is no room."""
    task, status = state.tasks[task_index], state.status[0]
    index = wide(task.spare)
    if index != NONE:
        task.spare = state.runs[index].next
    elif status.run_count < len(state.runs) and status.event_count + task.use_count <= len(state.events):
        index = status.run_count
        run = state.runs[index]
        run.task, run.first_event, run.end_event = task_index, status.event_count, status.event_count + task.use_count
        for at in range(task.use_count):
            event, use = state.events[run.first_event + at], state.uses[task.first_use + at]
            event.run, event.value, event.kind = index, use.value, use.kind
        status.run_count += 1
        status.event_count += task.use_count
    return index


@kernel_part
def add(state: SequenceState, task: int, key: int) -> int:
    """Add a run of the task at this key and return it. With no room for it, count a lasting fault and return NONE."""
    runs, events = state.runs, state.events
    before = key >> KEY_BITS
    while runs[runs[before].next].key <= key:
        before = runs[before].next
    index = NONE if runs[before].key == key else _allocate(state, task)
    if index == NONE:
        state.status[0].faults += len(events)
        return NONE
    run = runs[index]
    run.key, run.prev, run.next = key, before, runs[before].next
    run.own_bytes, run.change_bytes, run.fresh = state.tasks[task].own_bytes, 0, True
    for at in range(run.first_event, run.end_event):
        event = events[at]
        earlier = events[event.value].prev
        while events[earlier].key > key:
            earlier = events[earlier].prev
        event.key, event.prev, event.next = key, earlier, events[earlier].next
    _count_run(state, index, wide(1))
    _link(state, index)
    _suspect(state, index)
    return index


@kernel_part
def remove(state: SequenceState, index: int) -> None:
    _count_run(state, index, wide(-1))
    _unlink(state, index)


@kernel_inline
def _is_useless(state: SequenceState, index: int) -> bool:
    run = state.runs[index]
    if not run.active or state.tasks[run.task].runs <= state.tasks[run.task].fewest:
        return False
    for at in range(run.first_event, run.end_event):
        event = state.events[at]
        is_read = event.kind == MAKE and state.events[event.next].kind >= READ
        if is_read and (event.prev == event.value or not state.values[event.value].orders):
            return False
    return True


@kernel_part
def prune(state: SequenceState) -> None:
    """Remove the runs that the move in hand left with no reader, and then those that only fed them."""
    status = state.status[0]
    while status.suspect_count:
        status.suspect_count -= 1
        index = wide(state.suspects[status.suspect_count])
        state.runs[index].suspect = False
        if _is_useless(state, index):
            remove(state, index)


@kernel_part
def finish(state: SequenceState, keep: bool) -> None:
    """Keep the move in hand, or undo it."""
    runs, status = state.runs, state.status[0]
    if keep:
        status.time += status.added_time
    else:
        for at in range(status.edit_count - 1, -1, -1):
            if state.edits[at] > 0:
                _unlink(state, wide(state.edits[at]))
            else:
                _link(state, -wide(state.edits[at]))
    for at in range(status.touched_count):
        run = runs[state.touched[at]]
        run.touched = run.fresh = False
        if not keep:
            run.own_bytes, run.change_bytes = run.saved_own_bytes, run.saved_change_bytes
        if not run.active:
            run.next, state.tasks[run.task].spare = state.tasks[run.task].spare, state.touched[at]
    for at in range(status.suspect_count):
        runs[state.suspects[at]].suspect = False
    status.faults = status.edit_count = status.touched_count = status.suspect_count = 0
    status.added_time = status.added_area = 0.0


@kernel_part
def load(state: SequenceState, sequence: np.ndarray, length: int) -> None:
    """Start again from a valid sequence of tasks, spread evenly over the buckets. O(events)."""
    status = state.status[0]
    buckets = 1
    while buckets * RUNS_PER_BUCKET < length:
        buckets *= 2
    for index in range(buckets + 1):
        marker = state.runs[index]
        marker.key, marker.prev, marker.next, marker.active = index << KEY_BITS, max(index - 1, 0), index + 1, False
    for value in range(len(state.values)):
        state.events[value].prev = state.events[value].next = value
    for task in range(len(state.tasks)):
        state.tasks[task].runs = state.tasks[task].spare = 0
    status.buckets, status.run_count, status.event_count = buckets, buckets + 1, len(state.values)
    status.length, status.time = 0, 0.0
    spacing = (buckets << KEY_BITS) // length
    for at in range(length):
        status.end_key = (at * spacing + spacing // 2) | 1  # odd, so never a marker's key
        add(state, wide(sequence[at]), status.end_key)
    finish(state, flag(True))
    for index in range(2 * buckets - 1, 0, -1):
        measure(state, index)


@kernel_part
def store(state: SequenceState, sequence: np.ndarray) -> int:
    """Write out the sequence of tasks, and return its length."""
    buckets, length = state.status[0].buckets, 0
    index = state.runs[0].next
    while index != buckets:
        if index > buckets:
            sequence[length] = state.runs[index].task
            length += 1
        index = state.runs[index].next
    return length
