"""Memory along the sequence, as a binary tree over buckets of a few runs each.

Node 1 is the root, and node `buckets + b` is bucket b. Figures are relative to a node's own start, so lengthening a
lifetime changes two leaves and their ancestors: O(log runs).
"""

from lowtide.compiled import kernel_inline, kernel_part
from lowtide.solve.remat.state import KEY_BITS, SequenceState

_LOWEST = -(2**62)


@kernel_inline
def measure(state: SequenceState, index: int) -> None:
    """Bring one node up to date from its runs or its children."""
    node, buckets = state.nodes[index], state.status[0].buckets
    if index >= buckets:
        carried = high = 0
        at = state.runs[index - buckets].next
        while at > buckets:
            run = state.runs[at]
            high = max(high, carried + run.own_bytes)
            carried += run.change_bytes
            at = run.next
        node.change_bytes, node.high_bytes, node.low_bytes, node.sum_bytes = carried, high, high, high
        node.width = 1
    else:
        left, right = state.nodes[2 * index], state.nodes[2 * index + 1]
        node.change_bytes = left.change_bytes + right.change_bytes
        node.high_bytes = max(left.high_bytes, left.change_bytes + right.high_bytes)
        node.low_bytes = min(left.low_bytes, left.change_bytes + right.low_bytes)
        node.sum_bytes = left.sum_bytes + right.sum_bytes + right.width * left.change_bytes
        node.width = left.width + right.width


@kernel_inline
def carried_into(state: SequenceState, index: int) -> int:
    """The bytes that are resident as a node's span begins."""
    carried = 0
    while index > 1:
        carried += (index & 1) * state.nodes[index - 1].change_bytes
        index >>= 1
    return carried


@kernel_part
def highest_between(state: SequenceState, first_key: int, last_key: int) -> int:
    """The peak of the buckets from one key through another, as it was before the move in hand."""
    nodes, buckets = state.nodes, state.status[0].buckets
    left, right = buckets + (first_key >> KEY_BITS), buckets + (last_key >> KEY_BITS) + 1
    carried, left_high, right_high = carried_into(state, left), _LOWEST, _LOWEST
    while left < right:
        if left & 1:
            left_high = max(left_high, carried + nodes[left].high_bytes)
            carried += nodes[left].change_bytes
        if right & 1:
            right_high = max(nodes[right - 1].high_bytes, nodes[right - 1].change_bytes + right_high)
        left, right = (left + 1) >> 1, right >> 1
    return max(left_high, carried + right_high)


@kernel_inline
def excess_under(state: SequenceState, top: int, room_bytes: int) -> float:
    """The bytes by which the buckets under `top` exceed the room, added up. O(log runs) for each crossing of it."""
    excess, index = 0.0, top
    while True:
        node = state.nodes[index]
        if node.high_bytes > room_bytes:
            if node.low_bytes < room_bytes:
                index *= 2
                continue
            excess += node.sum_bytes - node.width * room_bytes
        room_bytes -= node.change_bytes
        while index & 1 and index != top:
            index >>= 1
        if index == top:
            return excess
        index += 1


@kernel_inline
def _mark(state: SequenceState, index: int) -> None:
    if not state.is_dirty[index]:
        state.is_dirty[index] = True
        state.dirty[state.status[0].dirty_count] = index
        state.status[0].dirty_count += 1


@kernel_part
def settle(state: SequenceState, allowance_bytes: float) -> bool:
    """Take in the move in hand, unless it adds more than the allowance to the excess over the budget."""
    status = state.status[0]
    first, last = 2 * status.buckets, 0
    status.dirty_count = 0
    for at in range(status.touched_count):
        run = state.runs[state.touched[at]]
        moved = run.fresh or not run.active
        if moved or run.change_bytes != run.saved_change_bytes or run.own_bytes != run.saved_own_bytes:
            leaf = status.buckets + (run.key >> KEY_BITS)
            first, last = min(first, leaf), max(last, leaf)
            _mark(state, leaf)
    while first != last:
        first, last = first >> 1, last >> 1
    top = first  # nothing changes outside this node's span
    room_bytes = status.budget_bytes - carried_into(state, top)
    allowance_bytes += excess_under(state, top, room_bytes)

    done = 0
    while allowance_bytes >= 0 and done < status.dirty_count:
        index = state.dirty[done]
        state.saved_nodes[done] = state.nodes[index]
        measure(state, index)
        if index != top:
            _mark(state, index >> 1)
        done += 1
    accepted = allowance_bytes >= 0 and excess_under(state, top, room_bytes) <= allowance_bytes
    for at in range(status.dirty_count):
        state.is_dirty[state.dirty[at]] = False
        if not accepted and at < done:
            state.nodes[state.dirty[at]] = state.saved_nodes[at]
    while accepted and top > 1:
        top >>= 1
        measure(state, top)
    return accepted
