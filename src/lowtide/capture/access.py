"""Gives the step's Python real data in the middle of a step.

There are three ways, from the cheapest:

- A *read* borrows values. It is a node that later ones wait for, and costs no memory afterwards.
- *Exposing* a tensor gives it real bytes for good, for code that takes a pointer and may write through it.
- *Ending the segment* runs all that was issued. Every tensor that is still alive is then real, as in eager.
"""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from lowtide import private
from lowtide.capture import generators
from lowtide.capture.paths import Node
from lowtide.capture.segment import Purpose
from lowtide.capture.sizes import Sizes
from lowtide.capture.tracker import NO_DATA, UNKNOWN, is_plain
from lowtide.core.graph import Phase
from lowtide.ir import kernels
from lowtide.ir.calls import READ, UPDATE, PythonCall, View
from lowtide.ir.tensors import bytes_of, layout_of, start_bytes_of, tensor_in, tensors_in
from lowtide.private import OpOverload

if TYPE_CHECKING:
    from lowtide.capture.follower import Follower

aten = torch.ops.aten
_FEW_ACTIVATIONS = 0.1
"""After a backward, a read ends the segment if at most this share of the forward's bytes is still alive."""
_SEES_WHOLE_STORAGE = ("as_strided", "slice_scatter", "select_scatter", "diagonal_scatter", "resize", "record_stream")
_NO_VALUES = {
    Purpose.REPLAY: "static=True cannot repeat that. Do it outside the step, or leave `static` out",
    Purpose.RECORD: "a graph is recorded here without real weights. Use lowtide.optimize, which runs the step",
}


def read(follower: "Follower", tensors: Sequence[torch.Tensor], cause: str) -> list[torch.Tensor]:
    """Real tensors with these values, to be used at once and not written."""
    segment, tracker = follower.segment, follower.tracker
    if follower.purpose is not Purpose.RUN:
        _require_knowable(follower, tensors, cause)
    wanted = {id(tensor): tensor for tensor in tensors if _is_in_use(follower, tensor)}
    for tensor in tensors:
        if id(tensor) not in wanted:
            require_data(follower, tensor)
    if not wanted:
        return list(tensors)
    used, latest = [follower.use(tensor) for tensor in wanted.values()], segment.node
    key = READ, tracker.cursor()[1], *[(each.number, each.is_base, each.layout[3:]) for each in used]
    if (node := latest.children.get(key)) is None:
        numbers = tuple(dict.fromkeys(each.number for each in used))
        if key in latest.ending_reads or _ends_segment(follower, numbers):
            latest.ending_reads = tuple({*latest.ending_reads, key})
            end_segment(follower, cause)
            return list(tensors)
        operands = tuple(View(each.number, each.layout, at) for at, each in enumerate(used))
        node = follower.add(key, Node(READ, PythonCall(operands), numbers))
    layouts = tuple([each.layout for each in used])
    tracker.move_to(node.id, follower.paths.sizes.interned(layouts, lambda: Sizes(layouts)).id, UNKNOWN)
    values = dict(zip(wanted, follower.executor.values_for(node), strict=True))
    return [values.get(id(tensor), tensor) for tensor in tensors]


def _is_in_use(follower: "Follower", tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and any(follower.tracker.status(tensor)[1:3])


def _ends_segment(follower: "Follower", numbers: Sequence[int]) -> bool:
    flow = follower.segment.flow
    needed = flow.needed_for(numbers)
    if not flow.can_run_early(needed):
        return True
    if follower.purpose is not Purpose.RUN or private.in_backward():
        return False
    if not any(node.phase is Phase.BACKWARD for node in needed):
        return False
    forward = {number for node in flow.nodes.values() if node.phase is Phase.FORWARD for number in node.makes}
    sizes_bytes, alive = follower.segment.sizes_bytes(), forward.intersection(follower.tracker.alive())
    return bool(sizes_bytes[list(alive)].sum() <= _FEW_ACTIVATIONS * sizes_bytes[list(forward)].sum())


def _require_knowable(follower: "Follower", tensors: Sequence[torch.Tensor], cause: str) -> None:
    """A replay may read only what is the same at every call, and a recording only what has data behind it."""
    segment, tracker = follower.segment, follower.tracker
    flow, outside = segment.flow, segment.collect_outside()
    numbers = [tracker.find(tensor) for tensor in tensors]
    needed = flow.needed_for(numbers)
    sources = flow.outside_of(needed) | {number for number in numbers if number not in flow.makers}
    if follower.purpose is Purpose.REPLAY:
        knowable = sources <= segment.literals and not any(node.random for node in needed)
    else:
        real = [outside[number] for number in sources if number in outside]
        real += [tensor for tensor, number in zip(tensors, numbers, strict=True) if number not in flow.makers]
        knowable = not any(tracker.status(tensor)[4] for tensor in real if is_plain(tensor))
    if not knowable:
        follower.refuse(f"{cause}, and {_NO_VALUES[follower.purpose]}")


def require_data(follower: "Follower", tensor: torch.Tensor) -> None:
    """For a tensor that no node makes. The running plan may have spilled it."""
    if is_plain(tensor) and follower.tracker.status(tensor)[4]:
        follower.executor.stop()
        if follower.tracker.status(tensor)[4]:
            follower.refuse(NO_DATA.removeprefix("lowtide: ").partition(" Inside")[0].removesuffix("."))


def end_segment(follower: "Follower", cause: str) -> None:
    if follower.purpose is not Purpose.RUN:
        follower.refuse(f"{cause}, and {_NO_VALUES[follower.purpose]}")
    follower.executor.end_segment()


def expose(follower: "Follower", tensors: Sequence[torch.Tensor], cause: str) -> None:
    """Afterwards each has its real bytes, and no node that is still to run depends on them."""
    tracker = follower.tracker
    for tensor in filter(is_plain, tensors):
        segment = follower.segment
        if follower.purpose is Purpose.REPLAY:
            _require_knowable(follower, [tensor], cause)
        number, pending, held, *_ = tracker.status(tensor)
        if pending:
            (whole,) = tracker.whole(number)
            (value,) = read(follower, [whole], cause)
            if follower.segment is segment:
                tracker.retire(whole)
                tracker.fill(whole, value.clone())
                segment.watch_exposed(whole)
        elif not held:
            require_data(follower, tensor)
        elif number < segment.declared_count or number in segment.flow.written or not _owns_storage(tensor):
            end_segment(follower, cause)
        else:  # the nodes so far get a copy
            follower.executor.stop()
            first = segment.collect_outside()[number]
            segment.outside[number] = tensor_in(private.storage_of(first).clone(), layout_of(first))
            tracker.retire(tensor)


def share(follower: "Follower", tensor: torch.Tensor, view: Any) -> None:
    """Another library now has a view of this exposed tensor. Operators on it can no longer be put off."""
    if not is_plain(tensor) or follower.purpose is not Purpose.RUN:
        return
    if 0 <= follower.tracker.find(tensor) < follower.segment.declared_count:
        follower.shared.append((tensor.detach(), weakref.ref(view) if isinstance(view, np.ndarray) else lambda: True))
        follower.tracker.wake_at(0)
    else:
        follower.tracker.lend(tensor)


def settle_shared(follower: "Follower") -> None:
    """Run the latest node now, if it uses a parameter or buffer that another library can see."""
    follower.shared = [(tensor, view) for tensor, view in follower.shared if view() is not None]
    if any(follower.tracker.status(tensor)[2] for tensor, _ in follower.shared):
        follower.executor.end_segment()
    if follower.shared:
        follower.tracker.wake_at(0)


def apply_updates(follower: "Follower") -> None:
    if follower.purpose is Purpose.RUN and any(node.target == UPDATE for node in follower.segment.node.path()):
        follower.executor.end_segment()


def _owns_storage(tensor: torch.Tensor) -> bool:
    return private.storage_of(tensor).nbytes() <= max(2 * layout_of(tensor).span_bytes, 2**20)


def why_now(
    follower: "Follower", func: OpOverload, args: Any, kwargs: dict[str, Any], given: list[torch.Tensor]
) -> str | None:
    """Why this operator cannot wait for a plan, if it cannot."""
    if not kernels.is_pure(func) and (follower.purpose is not Purpose.RECORD or kernels.is_collective(func)):
        return f"{func} may do more than compute its results"
    if not all(map(is_plain, given)):
        return f"{func} takes a tensor that is sparse, nested, quantized, or not on the CPU or a GPU"
    if torch.Tag.data_dependent_output in func.tags:
        return "the step reads a tensor's value"
    if torch.Tag.dynamic_output_shape in func.tags and func is not aten.index.Tensor:
        return f"the shape of the result of {func} depends on tensor values"
    if kernels.is_random(func, args, kwargs) and not generators.draws_fixed_amount(func):
        return None if follower.purpose is Purpose.RECORD else f"{func} draws as many random numbers as its data needs"
    if "quantiz" in str(func) and "fake_" not in str(func) and func.namespace == "aten":
        return f"{func} deals with quantized tensors"
    if kwargs.get("pin_memory") or "pin" in func.overloadpacket.__name__.split("_") or func is aten.is_pinned.default:
        return f"{func} deals with pinned memory"
    if _sees_whole_storage(func) and not (layout_of(args[0]).is_contiguous and "scatter" in str(func)):
        return f"{func} depends on a tensor's whole storage"
    written = _written(func, args, kwargs)
    if not written and not private.schema(func).returns and "assert_async" not in str(func):
        return f"{func} checks a tensor's values"
    if any(has_borrowed_memory(follower, tensor) for tensor in written):
        return f"{func} writes to memory that NumPy or another library shares"
    return None


def _sees_whole_storage(func: OpOverload) -> bool:
    return any(word in func.overloadpacket.__name__ for word in _SEES_WHOLE_STORAGE)


def _written(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    named = kernels.bound(func, args, kwargs)
    return tensors_in([named.get(name) for name in kernels.written_names(func)], kernels.silently_written(func, args))


def run_now(follower: "Follower", func: OpOverload, args: Any, kwargs: dict[str, Any], cause: str) -> Any:
    """Run an operator as eager does. Its results are tensors from outside to all that follows."""
    segment, given = follower.segment, tensors_in(args, list(kwargs.values()))
    random = kernels.is_random(func, args, kwargs)
    if follower.purpose is not Purpose.RUN:
        if random or not kernels.is_pure(func) or _written(func, args, kwargs):
            follower.refuse(f"{cause}, and {_NO_VALUES[follower.purpose]}")
        _require_knowable(follower, given, cause)
    # A sparse tensor's parts may be in use under other names. Collectives keep eager's order on every rank.
    unknown_parts = not all(is_plain(tensor) or tensor.is_meta for tensor in given)
    if unknown_parts or (kernels.is_collective(func) and any(node.meaning for node in segment.node.path())):
        end_segment(follower, cause)
    other_stream = on_other_stream(follower)
    keeps_operands = kernels.is_collective(func) or _sees_whole_storage(func) or "sparse" in str(func) + cause
    everything = keeps_operands or other_stream or "nested" in str(func) or "part of an operand" in cause
    expose(follower, given if everything else _written(func, args, kwargs), cause)
    values = dict(zip(map(id, given), read(follower, given, cause), strict=True))
    if other_stream and segment.stream:
        torch.cuda.current_stream(segment.stream.device).wait_stream(segment.stream)
    borrowed = {private.storage_address(values[id(t)]) for t in given if values[id(t)] is not t}
    args, kwargs = private.tree_map_only(torch.Tensor, lambda tensor: values[id(tensor)], (args, kwargs))
    result = func(*args, **kwargs)
    for tensor in tensors_in(result) if follower.purpose is Purpose.REPLAY else ():
        follower.segment.literals.add(follower.tracker.watch([tensor])[0])
    if borrowed and any(is_plain(each) and private.storage_address(each) in borrowed for each in tensors_in(result)):
        result = private.tree_map_only(torch.Tensor, torch.clone, result)
    return result


def on_other_stream(follower: "Follower") -> bool:
    stream = follower.segment.stream
    return stream is not None and torch.cuda.current_stream(stream.device) != stream


def without_masks(follower: "Follower", tensor: torch.Tensor, indices: Sequence[Any]) -> list[Any] | None:
    """The same indices with positions in place of each mask, so that only the masks are read. None if there is none."""
    if not any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return None
    found: list[Any] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            found.append(index)
            continue
        if index.shape != tensor.shape[len(found) : len(found) + index.dim()]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(tensor.shape)} at index {len(found)}"
            )
        cause = "the shape of a tensor that is indexed by a mask depends on tensor values"
        found += run_now(follower, aten.nonzero.default, (index,), {}, cause).unbind(1)
    return found


def has_borrowed_memory(follower: "Follower", tensor: torch.Tensor) -> bool:
    """Whether code that lowtide cannot see may write to it, as NumPy can. Parameters and buffers are trusted."""
    number, pending, held, resizable, _ = follower.tracker.status(tensor)
    if resizable or pending or held or follower.purpose is not Purpose.RUN:
        return False
    return not 0 <= number < follower.segment.declared_count


def snapshot(follower: "Follower", tensor: torch.Tensor) -> torch.Tensor:
    """A copy of its present bytes, at the same alignment. It is made again only if they have changed."""
    require_data(follower, tensor)
    storage, layout = private.storage_of(tensor), layout_of(tensor)
    if isinstance(private.base_of(tensor), nn.Parameter) or (tensor.is_cpu and storage.is_shared()):
        return tensor
    start = start_bytes_of(tensor)
    content, lead = bytes_of(storage)[start : start + layout.span_bytes], (storage.data_ptr() + start) % 64
    key, snapshots = (storage.data_ptr() + start, layout.span_bytes), follower.segment.snapshots
    if key not in snapshots or not torch.equal(snapshots[key][lead:], content):
        snapshots[key] = content.new_empty(lead + layout.span_bytes)
        snapshots[key][lead:].copy_(content)
    return tensor_in(private.storage_of(snapshots[key]), layout._replace(offset=0), lead)
