"""Runs an operator as eager does, in the middle of a step, where it cannot wait for a plan.

Its operands are borrowed by a read, and what it writes is exposed. Its results are tensors from outside to all that
follows. The read leaves room for its workspace.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch

from lowtide import private
from lowtide.capture import access, generators
from lowtide.capture.interfaces import Following
from lowtide.capture.rooms import Room
from lowtide.capture.segment import Purpose
from lowtide.capture.tracker import is_plain
from lowtide.ir import kernels, libraries, masks, switches, workspaces
from lowtide.ir.calls import Named
from lowtide.ir.tensors import find_operator, layout_of, span_of, tensors_in, with_tensors
from lowtide.private import OpOverload

aten = torch.ops.aten
_SEES_WHOLE_STORAGE = ("as_strided", "slice_scatter", "select_scatter", "diagonal_scatter", "resize", "record_stream")
_WORTH_AVOIDING_BYTES, _LITTLE = 2**20, 0.25
LOOKS = {
    aten._local_scalar_dense.default,
    *(
        getattr(getattr(aten, name), kind)
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
        for kind in ("Scalar", "Tensor")
    ),
}
_TOSSES = aten.rand.default, aten.randint.default, aten.randint.low
_undeclared_writes: dict[OpOverload, set[int]] = {}
"""For each impure operator that has run, the places of the operands that it wrote though its schema is silent."""


@dataclass(frozen=True)
class Issue:
    """An operator as the step has issued it."""

    func: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]
    autocast: Named = ()

    @cached_property
    def given(self) -> list[torch.Tensor]:
        return tensors_in(self.args, list(self.kwargs.values()))

    @cached_property
    def written(self) -> list[torch.Tensor]:
        names = kernels.written_names(self.func)
        declared = list(map(kernels.bound(self.func, self.args, self.kwargs).get, names)) if names else []
        return tensors_in(declared, kernels.silently_written(self.func, self.args))

    @cached_property
    def is_pure(self) -> bool:
        return kernels.is_pure(self.func, self.args, self.kwargs)

    @property
    def is_random(self) -> bool:
        return kernels.is_random(self.func, self.args, self.kwargs)


class Cause(NamedTuple):
    text: str
    exposes: bool = False
    """The operator needs its operands' own bytes: it keeps them, or looks beyond their elements."""


def is_trivial(follower: Following, issue: Issue) -> bool:
    """Whether it only draws one number, or looks at numbers that are at hand. A branch on those needs no plan."""
    if issue.func in _TOSSES:
        return math.prod(issue.args[-1]) == 1 and torch.device(issue.kwargs.get("device") or "cpu").type == "cpu"
    return issue.func in LOOKS and all(_is_at_hand(follower, tensor) for tensor in issue.given)


def _is_at_hand(follower: Following, tensor: torch.Tensor) -> bool:
    """On a GPU, floating-point state may be on its way back from a spill."""
    if not is_plain(tensor) or tensor.numel() != 1 or not (tensor.is_cpu or tensor.dtype in (torch.int64, torch.bool)):
        return False
    return not ((status := follower.tracker.status(tensor)).hollow or status.written_at)


def why_now(follower: Following, issue: Issue) -> Cause | None:
    """Why this operator cannot wait for a plan, as far as can be told without its results' layouts."""
    func, args, kwargs = issue.func, issue.args, issue.kwargs
    if libraries.communicates(func):
        return Cause(f"{func} communicates", exposes=True)
    if not all(map(is_plain, issue.given)):
        return Cause(f"{func} takes a tensor that is sparse, nested, quantized, or has no memory", exposes=True)
    if not issue.is_pure and follower.purpose is not Purpose.RECORD:
        return Cause(f"{func} may do more than compute its results", exposes=not private.schema(func).returns)
    if cause := _why_always(func):
        return cause
    if issue.is_random and not generators.draws_fixed_amount(func) and follower.purpose is not Purpose.RECORD:
        return Cause(f"{func} draws as many random numbers as its data needs")
    if kwargs.get("pin_memory"):
        return Cause(f"{func} deals with pinned memory")
    if _sees_whole_storage(func) and not (layout_of(args[0]).is_contiguous and "scatter" in str(func)):
        return Cause(f"{func} depends on a tensor's whole storage", exposes=True)
    if not issue.written and not private.schema(func).returns and "assert_async" not in str(func):
        return Cause(f"{func} checks a tensor's values")
    if issue.written and follower.visible_among(list(issue.written)):
        return Cause(f"{func} writes to memory that NumPy or another library shares")
    if _refills(follower, issue):
        return Cause("the step may wait for this copy to the GPU, and then refill its source")
    return None


@cache
def _why_always(func: OpOverload) -> Cause | None:
    if torch.Tag.data_dependent_output in func.tags:
        return Cause("the step reads a tensor's value")
    if torch.Tag.dynamic_output_shape in func.tags and func is not aten.index.Tensor:
        return Cause(f"the shape of the result of {func} depends on tensor values")
    if "quantiz" in str(func) and "fake_" not in str(func) and func.namespace == "aten":
        return Cause(f"{func} deals with quantized tensors")
    if "pin" in func.overloadpacket.__name__.split("_") or func is aten.is_pinned.default:
        return Cause(f"{func} deals with pinned memory")
    return None


def _refills(follower: Following, issue: Issue) -> bool:
    """Whether it is a copy to the GPU whose source may be pinned. Put off, it would have to block the host."""
    source = kernels.unawaited_source(issue.func, issue.args, issue.kwargs)
    is_upload = source is not None and source.is_cpu and not follower.tracker.status(source).pending
    return is_upload and follower.purpose is Purpose.RUN


@cache
def _sees_whole_storage(func: OpOverload) -> bool:
    return func.namespace == "aten" and any(word in func.overloadpacket.__name__ for word in _SEES_WHOLE_STORAGE)


def reads_little(follower: Following, issue: Issue, visible: list[torch.Tensor], made_bytes: int) -> bool:
    """Whether to run it at once is cheaper than to copy its visible operands, as when it takes rows from a dataset."""
    copied_bytes = sum(layout_of(tensor).span_bytes for tensor in visible)
    waits = any(each.is_floating_point() and follower.tracker.status(each).pending for each in issue.given)
    return not waits and copied_bytes > _WORTH_AVOIDING_BYTES and made_bytes < _LITTLE * copied_bytes


def run_now(follower: Following, issue: Issue, cause: Cause) -> Any:
    func, given, written = issue.func, issue.given, issue.written
    if follower.purpose is not Purpose.RUN:
        if issue.is_random or not issue.is_pure or written:
            access.end_segment(follower, cause.text)
        access.require_knowable(follower, given, cause.text)
    # A sparse tensor's parts may be in use under other names. Collectives keep eager's order on every rank.
    unknown_parts = not all(is_plain(tensor) or tensor.is_meta for tensor in given)
    if unknown_parts or (libraries.communicates(func) and follower.segment.communicates):
        access.end_segment(follower, cause.text)
    other_stream = access.on_other_stream(follower)
    written = written + [given[at] for at in _undeclared_writes.get(func, ()) if at < len(given)]
    exposes = cause.exposes or other_stream or any(word in str(func) for word in ("sparse", "nested"))
    access.expose(follower, given if exposes else written, cause.text)
    follower.executor.before_writing(list(filter(is_plain, written)))

    hidden_bytes, is_own = workspaces.hidden_bytes(func, issue.args, issue.kwargs), not libraries.is_foreign(func)
    room = Room(follower, func, () if libraries.communicates(func) else given, hidden_bytes, is_own)
    values = room.read(given, cause.text)
    if libraries.joins_ranks(func):
        follower.executor.before_collective()
    if other_stream and (stream := follower.segment.stream):
        torch.cuda.current_stream(stream.device).wait_stream(stream)
    result = room.measuring(partial(_run, follower, issue, values))
    values.clear()
    room.close(result, given)
    return result


def _run(follower: Following, issue: Issue, values: list[torch.Tensor]) -> Any:
    given, is_pure = issue.given, issue.is_pure
    lent = {at: value for at, value in enumerate(values) if not _is_same_memory(value, given[at])}
    # Where the plan has not moved an operand's bytes, the operator gets the user's own object.
    operands = {id(tensor): lent.get(at, tensor) for at, tensor in enumerate(given)}
    watched = () if is_pure or issue.func in _undeclared_writes else _in_use(follower, given)
    before = {at: span_of(values[at]).clone() for at in watched}
    holders = {at: _holders(value) for at, value in lent.items()}
    result = _call(issue, operands, counts_versions=not is_pure)
    borrowed = {private.storage_address(value) for value in lent.values()}
    if any(is_plain(each) and private.storage_address(each) in borrowed for each in tensors_in(result)):
        result = private.tree_map_only(torch.Tensor, torch.clone, result)
    if not is_pure:
        if any(_holders(value) > holders[at] for at, value in lent.items()):
            follower.executor.stop()  # it has kept one, which the plan would write over
        _mend_undeclared_writes(follower, issue, values, before)
    return result


def _call(issue: Issue, operands: dict[int, torch.Tensor], counts_versions: bool) -> Any:
    args, values = with_tensors((issue.args, list(issue.kwargs.values())), lambda each: operands[id(each)])
    kwargs = dict(zip(issue.kwargs, values, strict=True))
    with switches.as_issued(issue.autocast, counts_versions):
        return issue.func(*args, **kwargs)


def _is_same_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one is other or private.storage_address(one) == private.storage_address(other)


def _in_use(follower: Following, tensors: Sequence[torch.Tensor]) -> list[int]:
    return [at for at, tensor in enumerate(tensors) if is_plain(tensor) and follower.tracker.status(tensor).in_use]


def _holders(tensor: torch.Tensor) -> int:
    return sys.getrefcount(tensor) + private.tensor_count(private.storage_of(tensor))


def _mend_undeclared_writes(
    follower: Following, issue: Issue, values: list[torch.Tensor], before: dict[int, torch.Tensor]
) -> None:
    """Take each back, since earlier nodes may not have run, and make it again in the tensor's own bytes."""
    after = {at: span_of(values[at]).clone() for at in before if not torch.equal(span_of(values[at]), before[at])}
    _undeclared_writes.setdefault(issue.func, set()).update(after)
    for at in after:
        span_of(values[at]).copy_(before[at])
        follower.tracker.forget_version(follower.tracker.find(issue.given[at]))
    for at, content in after.items():
        access.expose(follower, [tensor := issue.given[at]], f"{issue.func} writes to an operand")
        follower.executor.before_writing([tensor])
        span_of(tensor).copy_(content)


def without_masks(follower: Following, tensor: torch.Tensor, indices: Sequence[Any]) -> Issue | None:
    """The same indexing in a form whose shapes need no data, so that only the masks are read. None if there is none."""
    if not any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return None
    cause, found = "the shape of a tensor that is indexed by a mask depends on tensor values", list[Any]()
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            found.append(index)
            continue
        if index.shape != tensor.shape[len(found) : len(found) + index.dim()]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(tensor.shape)} at index {len(found)}"
            )
        if sum(each is not None for each in indices) == 1 and index.dtype is torch.bool and index.is_contiguous():
            count = int(access.read(follower, [index], cause)[0].count_nonzero())
            return Issue(find_operator(masks.TARGET), (tensor, index, len(found), count), {})
        found += run_now(follower, Issue(aten.nonzero.default, (index,), {}), Cause(cause)).unbind(1)
    return Issue(aten.index.Tensor, (tensor, found), {})
