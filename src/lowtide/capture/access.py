"""Gives the step's Python real data in the middle of a step.

There are three ways, from the cheapest:

- A *read* borrows values. It is a node that later ones wait for, and costs no memory afterwards.
- *Exposing* a tensor gives it real bytes for good, for code that takes a pointer and may write through it.
- *Ending the segment* runs all that was issued. Every tensor that is still alive is then real, as in eager.
"""

from collections.abc import Sequence
from functools import partial

import torch

from lowtide import private
from lowtide.capture import trail
from lowtide.capture.interfaces import Following
from lowtide.capture.paths import Form
from lowtide.capture.segment import COUNTED_BYTES, Purpose
from lowtide.capture.sizes import Sizes
from lowtide.capture.tracker import is_plain
from lowtide.core.graph import Role
from lowtide.ir.calls import READ, Layout, PythonCall, View
from lowtide.ir.tensors import bytes_of, layout_of, span_of, start_bytes_of, tensor_in, view_of

_FEW_ACTIVATIONS = 0.1
"""After a backward, a read ends the segment if at most this share of the forward's bytes is still alive."""
_ALIGNMENT_BYTES = 256
"""A library may choose its kernel by an address's remainder."""
_COPIED_BYTES = 2**18
_NO_VALUES = {
    Purpose.REPLAY: "static=True cannot repeat that. Do it outside the step, or leave `static` out",
    Purpose.RECORD: "a graph is recorded here without real weights. Use lowtide.optimize, which runs the step",
}


def read(follower: Following, tensors: Sequence[torch.Tensor], cause: str, room_bytes: int = 0) -> list[torch.Tensor]:
    """Real tensors with these values, to be used at once and not written. The plan leaves this much room meanwhile."""
    await_state(follower, tensors)
    segment, tracker = follower.segment, follower.tracker
    if follower.purpose is not Purpose.RUN:
        require_knowable(follower, tensors, cause)
    wanted = {id(tensor): tensor for tensor in tensors if is_plain(tensor) and tracker.status(tensor).in_use}
    for tensor in tensors:
        if id(tensor) not in wanted:
            require_data(follower, tensor)
    if not wanted and not room_bytes:
        return list(tensors)
    part = _part_of_small(follower, tensors[0]) if len(tensors) == 1 and not room_bytes else None
    if part in segment.last_read:
        return [view_of(segment.last_read[part], layout_of(tensors[0]))]
    used = follower.use(list(wanted.values()))
    if _ends_segment(follower, [each.number for each in used]):
        end_segment(follower, cause)
        return read(follower, tensors, cause, room_bytes)
    layouts, paths = tuple([each.layout for each in used]), follower.paths
    form = paths.form((READ, *[layout[3:] for layout in layouts]), partial(_reading, layouts))
    follower.append(form, paths.sizes.interned(layouts, lambda: Sizes(layouts)), used)
    if room_bytes:
        segment.leave_room(segment.position, room_bytes)
    values = dict(zip(wanted, follower.executor.values_for(used), strict=True))
    if part:
        segment.last_read = {part: _storage_copy(values[id(tensors[0])], tensors[0])}
    for tensor in tensors:  # the plan may have gone on to spill the others
        if id(tensor) not in wanted:
            require_data(follower, tensor)
    return [values.get(id(tensor), tensor) for tensor in tensors]


def _part_of_small(follower: Following, tensor: torch.Tensor) -> tuple[int, int] | None:
    """The number and the version of a small pending storage, if this is only a part of it.

    A loop over experts or over samples reads the other parts next. A copy serves those, so they leave no node.
    """
    status, size_bytes = follower.tracker.status(tensor), private.storage_of(tensor).nbytes()
    is_part = status.pending and tensor.numel() * tensor.element_size() < size_bytes <= _COPIED_BYTES
    is_usual = follower.purpose is Purpose.RUN and not on_other_stream(follower)
    return (status.number, status.written_at) if is_part and is_usual else None


def _storage_copy(value: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """A plan with room for larger sizes may have given the value more bytes than the pending tensor has."""
    start = start_bytes_of(value) - start_bytes_of(tensor)
    return bytes_of(private.storage_of(value))[start : start + private.storage_of(tensor).nbytes()].clone()


def _reading(layouts: Sequence[Layout]) -> Form:
    return Form(READ, PythonCall(tuple(View(at, layout, at) for at, layout in enumerate(layouts))), (0,) * len(layouts))


def await_state(follower: Following, tensors: Sequence[torch.Tensor]) -> None:
    """Run the update that makes any of these."""
    promised = follower.segment.promised
    if promised and any(is_plain(tensor) and private.storage_address(tensor) in promised for tensor in tensors):
        end_segment(follower, "the step uses an optimizer's state before its first update has run")


def _ends_segment(follower: Following, numbers: Sequence[int]) -> bool:
    segment = follower.segment
    if not follower.tracker.flags_so_far():
        return False
    needed = (flow := segment.flow).needed_for(numbers)
    if not flow.can_run_early(needed):
        return True
    is_backward = segment.trail.rows[:, trail.FLAGS] & trail.BACKWARD > 0
    if follower.purpose is not Purpose.RUN or private.in_backward() or not is_backward[needed].any():
        return False
    forward_bytes = segment.sizes_bytes() * ((flow.makers > 0) & ~is_backward[flow.makers])
    return bool(forward_bytes[follower.tracker.alive()].sum() <= _FEW_ACTIVATIONS * forward_bytes.sum())


def require_knowable(follower: Following, tensors: Sequence[torch.Tensor], cause: str) -> None:
    """A replay may read only what is the same at every call, and a recording only what has data behind it."""
    segment, tracker = follower.segment, follower.tracker
    flow, outside = segment.flow, segment.collect_outside()
    numbers = [tracker.find(tensor) for tensor in tensors]
    needed = segment.nodes(flow.needed_for(numbers))
    sources = {n for n in (*numbers, *(n for node in needed for n in node.operands)) if not flow.is_made(n)}
    if follower.purpose is Purpose.REPLAY:
        knowable = sources <= segment.literals and not any(node.form.random for node in needed)
    else:
        real = [outside[number] for number in sources if number in outside]
        real += [tensor for tensor, number in zip(tensors, numbers, strict=True) if not flow.is_made(number)]
        knowable = not any(tracker.status(tensor).hollow for tensor in real if is_plain(tensor))
    if not knowable:
        follower.refuse(f"{cause}, and {_NO_VALUES[follower.purpose]}")


def require_data(follower: Following, tensor: torch.Tensor) -> None:
    """For a tensor that no node makes. The running plan may have spilled it, or be moving it."""
    if not is_plain(tensor):
        return
    if follower.tracker.status(tensor).hollow or private.storage_address(tensor) in follower.paths.visibility.moving:
        follower.executor.stop()
        if follower.tracker.status(tensor).hollow:
            follower.refuse(
                f"a tensor of shape {list(tensor.shape)} has no data, since the call that made it was taken back, or "
                "is still running in another thread. Keep a running total in a buffer, or add to it in place"
            )


def end_segment(follower: Following, cause: str) -> None:
    if follower.purpose is not Purpose.RUN:
        follower.refuse(f"{cause}, and {_NO_VALUES[follower.purpose]}")
    follower.executor.end_segment()


def expose(follower: Following, tensors: Sequence[torch.Tensor], cause: str) -> None:
    """Afterwards each has its real bytes, and no node that is still to run depends on them."""
    await_state(follower, tensors)
    tracker = follower.tracker
    for tensor in filter(is_plain, tensors):
        segment = follower.segment
        if follower.purpose is Purpose.REPLAY:
            require_knowable(follower, [tensor], cause)
        number, pending, held, *_, written_at = tracker.status(tensor)
        if pending:
            (whole,) = tracker.whole(number)
            (value,) = read(follower, [whole], cause)
            if follower.segment is segment:
                tracker.retire(whole)
                tracker.fill(whole, value.clone())
                segment.watch(whole)
        elif not held:
            require_data(follower, tensor)
        elif number < segment.declared_count or written_at or not _owns_storage(tensor):
            end_segment(follower, cause)
        else:  # the nodes so far get a copy
            follower.executor.stop()
            follower.executor.require_unchanged()
            first = segment.collect_outside()[number]
            segment.outside[number] = tensor_in(private.storage_of(first).clone(), layout_of(first))
            tracker.retire(tensor)
            segment.watch(tensor, COUNTED_BYTES, Role.INPUT)


def _owns_storage(tensor: torch.Tensor) -> bool:
    return private.storage_of(tensor).nbytes() <= max(2 * layout_of(tensor).span_bytes, 2**20)


def on_other_stream(follower: Following) -> bool:
    stream = follower.segment.stream
    return stream is not None and torch.cuda.current_stream(stream.device) != stream


def snapshot(follower: Following, tensor: torch.Tensor) -> torch.Tensor:
    """A private copy of a visible tensor's bytes, at the same alignment. It is made again only if they have changed."""
    require_data(follower, tensor)
    content, segment = span_of(tensor), follower.segment
    address = private.storage_of(tensor).data_ptr() + int(content.storage_offset())
    key, lead = (address, len(content), tensor.dtype), address % _ALIGNMENT_BYTES
    if key not in segment.snapshots or not torch.equal(segment.snapshots[key], content):
        whole = content.new_empty(_ALIGNMENT_BYTES + len(content))
        start = (lead - whole.data_ptr()) % _ALIGNMENT_BYTES // tensor.element_size() * tensor.element_size()
        segment.snapshots[key] = whole[start : start + len(content)].copy_(content)
        follower.tracker.judge([whole], False)
        segment.watch(tensor, COUNTED_BYTES, Role.INPUT)
    copy = segment.snapshots[key]
    return tensor_in(private.storage_of(copy), layout_of(tensor)._replace(offset=0), int(copy.storage_offset()))
