"""The changes that the search tries. Each leaves its edits in hand, to be judged and then kept or undone.

Shifting, adding and removing one run are the moves of FastSA (Imanishi et al., NeurIPS 2023). Here a move also
carries along what it needs: a recomputation remakes its own missing inputs, to a random depth, and whatever loses its
last reader goes. So an in-place chain or a whole block is recomputed, moved or dropped in one step.
"""

from lowtide.compiled import kernel_inline, kernel_part
from lowtide.solve.remat.sequence import add, is_gone, key_after, key_before, remove
from lowtide.solve.remat.state import (
    DESTROY,
    DONATE,
    FIRST_OPERATOR,
    MAKE,
    NONE,
    READ,
    VOID,
    SequenceState,
    flag,
    uniform,
    wide,
)
from lowtide.solve.remat.tree import highest_between

_FEW_EDITS, _MANY_EDITS = 96, 768


@kernel_inline
def _most_edits(state: SequenceState) -> int:
    """For one move. A whole layer must fit, and in a long sequence of tiles that is hundreds of runs."""
    return min(_MANY_EDITS, max(_FEW_EDITS, state.status[0].length // 16))


@kernel_inline
def _origin(state: SequenceState, at: int) -> int:
    """The event that made the copy which this event reads."""
    while state.events[at].kind >= READ:
        at = state.events[at].prev
    return at


@kernel_inline
def _add_inside(state: SequenceState, task: int, key: int) -> int:
    """Add a run, unless that would put it before the source or after the sink."""
    status = state.status[0]
    if state.runs[status.buckets + 1].key < key < status.end_key:
        return add(state, task, key)
    status.faults += len(state.events)
    return NONE


@kernel_part
def _remake(state: SequenceState, at: int, key: int) -> int:
    """Give a read a new copy, recomputed or fetched at this key. Returns the new run, or NONE."""
    event = state.events[at]
    value, earlier = state.values[event.value], state.events[event.prev]
    sole_reader = earlier.kind == MAKE and state.events[event.next].kind < READ
    can_rerun = value.maker != NONE and (sole_reader or state.tasks[value.maker].most > 1)
    can_fetch = value.fetcher != NONE and event.prev != event.value
    if can_fetch and (not can_rerun or uniform(state) < 0.4):
        index = _add_inside(state, wide(value.fetcher), key)
        if index != NONE and is_gone(state.events[state.events[state.runs[index].first_event].prev].kind):
            stored = state.values[state.events[state.runs[index].first_event].value]
            source = wide(state.events[event.prev].prev)
            if state.events[source].kind == MAKE or uniform(state) < 0.5:
                spill_key = key_after(state, state.events[_origin(state, source)].run)
            else:
                spill_key = key_before(state, state.events[source].run)
            _add_inside(state, wide(stored.maker), spill_key)
        return index
    return _add_inside(state, wide(value.maker), key) if can_rerun else NONE


@kernel_part
def _supply(state: SequenceState, index: int, zeal: float, only_free: bool) -> None:
    """Remake what a new run reads: always if it is gone, and with chance `zeal` if it would have to live longer.

    With `only_free`, only what nothing else reads is remade by choice, which moves its maker and costs no time.
    """
    events, status = state.events, state.status[0]
    count = 0
    while True:
        if index != NONE:
            first, end = state.runs[index].first_event, state.runs[index].end_event
            backwards = uniform(state) < 0.5
            for at in range(first, end):
                state.pending[count] = first + end - 1 - at if backwards else at
                count += events[state.pending[count]].kind >= READ
        if count == 0 or status.edit_count > _most_edits(state):
            return
        count -= 1
        at, index = wide(state.pending[count]), NONE
        event = events[at]
        earlier, value = events[event.prev], state.values[event.value]
        if not is_gone(earlier.kind):
            if events[event.next].kind >= READ or state.runs[earlier.run].fresh or uniform(state) >= zeal:
                continue
            if value.size_bytes == 0 or (only_free and earlier.kind != MAKE):
                continue
            if (
                not only_free
                and highest_between(state, earlier.key, event.key) + value.size_bytes <= status.budget_bytes
            ):
                continue
        elif event.prev == event.value and events[event.next].kind == MAKE:
            # Nothing has made it yet, so its first maker comes forward.
            maker = wide(events[event.next].run)
            remove(state, maker)
            index = _add_inside(state, wide(state.runs[maker].task), key_before(state, event.run))
            continue
        index = _remake(state, at, key_before(state, event.run))
        if index == NONE and is_gone(earlier.kind):
            return


@kernel_part
def recompute(state: SequenceState, at: int) -> None:
    """Free a value between a read and the use before it, by making or fetching it again."""
    event, status = state.events[at], state.status[0]
    if event.kind < READ:
        return
    earlier, value = state.events[event.prev], state.values[event.value]
    if value.size_bytes == 0 or (value.maker == NONE and value.fetcher == NONE):
        return
    if state.runs[earlier.run].next == event.run and earlier.kind != DONATE:
        return  # no moment lies between, and the earlier run could not write over the value
    margin_bytes = value.size_bytes if uniform(state) < 0.25 else 0
    if highest_between(state, earlier.key, event.key) + margin_bytes <= status.budget_bytes:
        return
    key = key_before(state, event.run)
    if uniform(state) < 0.25:
        key -= int((key - earlier.key) * uniform(state) ** 2)
    index = _remake(state, at, key)
    _supply(state, index, min(1.0, 1.5 * uniform(state)) if uniform(state) < 0.7 else 0.0, flag(False))


@kernel_part
def drop(state: SequenceState, index: int) -> None:
    """Remove a recomputation or a fetch, so that its readers take the copy before."""
    run = state.runs[index]
    if state.tasks[run.task].runs <= state.tasks[run.task].fewest:
        return
    for at in range(run.first_event, run.end_event):
        event = state.events[at]
        if event.kind == MAKE and state.events[event.next].kind >= READ and is_gone(state.events[event.prev].kind):
            return
    remove(state, index)


@kernel_inline
def _window(state: SequenceState, index: int) -> tuple[int, int]:
    """The runs between which a run can move, and still read and feed the same copies."""
    events, runs = state.events, state.runs
    after, before = state.status[0].buckets + 1, state.status[0].buckets
    for at in range(runs[index].first_event, runs[index].end_event):
        event = events[at]
        orders = state.values[event.value].orders
        lower = upper = wide(event.value)
        if event.kind == MAKE:
            if events[event.next].kind >= READ and (not orders or event.prev == event.value):
                upper = event.next
        elif orders:
            lower = events[event.value].next
        elif event.kind == DESTROY or event.kind == VOID:
            lower = event.prev
        else:
            lower, upper = _origin(state, at), event.next
            while READ <= events[upper].kind < DESTROY:
                upper = events[upper].next
            if events[upper].kind == MAKE:
                upper = event.value
        if lower != event.value and events[lower].key > runs[after].key:
            after = events[lower].run
        if upper != event.value and events[upper].key < runs[before].key:
            before = events[upper].run
    return after, before


@kernel_inline
def _bring_readers(state: SequenceState, index: int) -> None:
    """After a run has moved earlier, bring its next reader along, then that one's, and so on at random."""
    while index != NONE and state.status[0].edit_count < _most_edits(state):
        run, reader = state.runs[index], NONE
        for at in range(run.first_event, run.end_event):
            event = state.events[at]
            later = state.events[event.next]
            nearer = reader == NONE or later.key < state.runs[reader].key
            if event.kind == MAKE and later.kind >= READ and nearer and not state.values[event.value].orders:
                reader = later.run
        if reader == NONE or state.runs[reader].task < FIRST_OPERATOR or uniform(state) < 0.15:
            return
        if state.runs[_window(state, reader)[0]].key > run.key:
            return
        remove(state, reader)
        index = _add_inside(state, wide(state.runs[reader].task), key_after(state, index))


@kernel_part
def shift(state: SequenceState, at: int) -> None:
    """Move an event's run: within its window, or next to another use of the event's value."""
    event, status = state.events[at], state.status[0]
    index = wide(event.run)
    run = state.runs[index]
    if run.task < FIRST_OPERATOR:
        return
    choice = uniform(state)
    if choice < 0.2:
        other = event.prev if choice < 0.1 else event.next
        if event.kind == MAKE and choice >= 0.1 and other != event.value:
            # Its first reader would have to take an older copy.
            other = event.value if is_gone(state.events[event.prev].kind) else state.events[other].next
        if other == event.value:
            return
        beside = state.events[other].run
        key = key_after(state, beside) if uniform(state) < 0.5 and event.kind != MAKE else key_before(state, beside)
    else:
        after, before = _window(state, index)
        first_key, last_key = state.runs[after].key, min(state.runs[before].key, status.end_key)
        if choice < 0.35:
            key = key_after(state, after)
        elif choice < 0.5 and before != status.buckets:
            key = key_before(state, before)
        else:
            key = first_key + int((last_key - first_key) * uniform(state))
    if state.runs[run.prev].key <= key <= state.runs[run.next].key:
        return
    later, alone = key > run.key, uniform(state) < 0.5
    remove(state, index)
    index = _add_inside(state, wide(run.task), key)
    if status.faults or (later and not alone):
        _supply(state, index, 0.9 if later and not alone else 0.0, uniform(state) < 0.8)
    if not later and not alone:
        _bring_readers(state, index)
