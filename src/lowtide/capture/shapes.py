"""What a kernel will return, without its data.

PyTorch's fake kernels say so, but get some layouts wrong, and the step's Python sees a layout before the kernel runs.
So a kernel is run once on scratch data for each pattern of layouts. Where the fake kernel was wrong, it is run for
each new shape too.
"""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from lowtide import private
from lowtide.capture.generators import noting_draws
from lowtide.capture.tracker import is_plain
from lowtide.ir import kernels, libraries, scratch, switches
from lowtide.ir.calls import Extent, KernelCall, Layout, Number, View
from lowtide.ir.tensors import arguments, find_operator, flat, layout_of, span_of, tensor_in, tensors_in, with_flags

_LOCK, _META = threading.RLock(), torch.device("meta")


class New(NamedTuple):
    """A result in a storage of its own."""

    layout: Layout
    size_bytes: int


class Rejected(str):
    """What a fake kernel says of arguments that it takes to be wrong."""


class Aliases(str):
    """Says that a kernel returns part of an operand, or writes to one though its schema is silent."""


@dataclass(frozen=True)
class Unwatched:
    """Another library's kernel that takes no scratch data, so nobody knows yet whether it draws random numbers."""

    shape: "Shape"
    pattern: object

    def settle(self, draws: bool) -> None:
        _faults[self.pattern] = _DRAWS if draws else ""


class Operand(NamedTuple):
    """A result that is one of the operands."""

    place: int


@dataclass(frozen=True, eq=False)
class Shape:
    results: Any
    """What the kernel returns, with `New` or `Operand` for each tensor, and lists for its lists and tuples."""
    flops: int

    @cached_property
    def leaves(self) -> list[Any]:
        return _leaves(self.results)


_NOTHING = Shape(None, 0)


@dataclass(frozen=True)
class Allowance:
    """What may be spent on running a kernel to check its layouts."""

    max_bytes: float
    max_flops: float
    make_room: Callable[[], None]


_trusted: dict[object, bool] = {}
_examples: dict[object, Shape] = {}
_by_meta: dict[object, str | None] = {}
"""For a pattern whose meta kernel has agreed with its fake one, its results' device; empty if it has not. None until
the pattern comes at a second size."""
_faults: dict[object, str] = {}
"""For each pattern of another library's that has been watched: why it cannot run later, if it cannot."""
_ALONG_A_DIMENSION = {
    f"aten.{name}.default"
    for name in ("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "cumsum")
}
"""Their result has their operands' shape."""
_DRAWS = "an operator from another library draws random numbers"


def shape_of(target: str, call: KernelCall, now: switches.Switches, allowance: Allowance) -> Shape | str | Unwatched:
    """`call` has each operand as a view of its own index. A string says why the kernel cannot run later."""
    with _LOCK:
        pattern = _pattern(target, call, now)
        if libraries.is_foreign(find_operator(target)):
            return _foreign(target, call, pattern, allowance)
        if _trusted.get(pattern, True) and (alike := _like(_examples.get(pattern), target, call)):
            return alike
        if (
            _trusted.get(pattern, True)
            and (device := _by_meta.get(pattern))
            and (alike := _on_meta(target, call, device))
        ):
            return alike
        shape = _faked(target, call)
        if isinstance(shape, Shape):
            _compare_with_meta(target, call, pattern, shape)
        shape = _checked(target, call, pattern, shape, allowance) if isinstance(shape, Shape) else shape
        if isinstance(shape, Shape) and _like(shape, target, call, must_equal=True):
            _examples[pattern] = shape
        return shape


def _like(example: Shape | None, target: str, call: KernelCall, must_equal: bool = False) -> Shape | None:
    """Where a result's shape follows by a simple rule, its dimensions have the order that they had at other sizes. A
    fake kernel would take 20 times as long to say so, at every new length."""
    if example is None:
        return None
    shapes, flops = [view.layout.shape for view in scratch.operands(call)], 0
    if target == "aten.mm.default" and shapes[0][1] == shapes[1][0]:
        shape: tuple[int, ...] = shapes[0][0], shapes[1][1]
        flops = 2 * math.prod(shape) * shapes[0][1]
    elif target in _ALONG_A_DIMENSION or kernels.is_pointwise(find_operator(target)):
        columns = list(zip_longest(*map(reversed, shapes), fillvalue=1))[::-1]
        shape = tuple(map(max, columns))
        if any(size not in (1, most) for column, most in zip(columns, shape, strict=True) for size in column):
            return None
    else:
        return None
    if isinstance(example.results, Operand):
        return example if shapes[example.results.place] == shape else None
    if not isinstance(example.results, New) or len((old := example.results.layout).shape) != len(shape):
        return None
    layout = old.dense_as(shape)
    found = New(layout, layout.span_bytes)
    return None if must_equal and found != example.results else Shape(found, flops)


def _compare_with_meta(target: str, call: KernelCall, pattern: object, shape: Shape) -> None:
    if pattern not in _by_meta:
        _by_meta[pattern] = None
    elif _by_meta[pattern] is None:
        device = str(
            scratch.device_of(
                replace(call, results=tuple(View(0, x.layout) for x in shape.leaves if isinstance(x, New)))
            )
        )
        found = _on_meta(target, call, device) if target.startswith("aten.") and not call.autocast else None
        _by_meta[pattern] = device if found and (found.results, found.flops) == (shape.results, shape.flops) else ""


def _on_meta(target: str, call: KernelCall, device: str) -> Shape | None:
    """A tenth of a fake kernel's time, since it knows no device. None if it has any doubt."""
    kernel, layouts = find_operator(target), [view.layout for view in scratch.operands(call)]
    with private.bare_dispatch(), suppress(Exception):
        given = [
            with_flags(
                torch.empty_strided(each.shape, each.stride, dtype=getattr(torch, each.dtype), device=_META), each
            )
            for each in layouts
        ]
        args, kwargs = arguments(call, lambda view: given[view.value])
        kwargs |= {"device": _META} if "device" in kernels.argument_names(kernel) else {}
        result = kernels.run_fake(kernel, args, kwargs)
        is_same = all((one.shape, one.stride()) == layout[:2] for one, layout in zip(given, layouts, strict=True))
        if is_same and not isinstance(described := _described(kernel, result, given, device), str):
            return Shape(described[0], kernels.flops(kernel, args, kwargs, result))
    return None


def distrust(target: str, call: KernelCall, now: switches.Switches) -> None:
    """The real kernel was seen to differ from the fake one at one shape, though it agreed at another."""
    with _LOCK:
        _trusted[_pattern(target, call, now)] = False


def masked(item: Any, sizes: bool = True) -> Any:
    """A key for arguments: coefficients count only by type, and by whether they are zero. 1, 1.0 and True differ."""
    if isinstance(item, View):
        return item if sizes else View
    if isinstance(item, tuple):
        return tuple([masked(part, sizes) for part in item])
    if isinstance(item, Extent):
        return repr(item.value) if sizes else len(item.value) if isinstance(item.value, tuple) else type(item.value)
    if isinstance(item, Number):
        return type(item.value), not item.value
    return repr(item) if isinstance(item, bool | float | complex) else item


def _faked(target: str, call: KernelCall) -> Shape | str:
    kernel, mode = find_operator(target), private.FakeTensorMode(allow_fallback_kernels=False)
    log = logging.getLogger("torch._subclasses.fake_tensor")  # it prints the traceback of each error that it raises
    was_disabled, log.disabled = log.disabled, True
    mode.cache_enabled = False
    with private.without_modes(), private.usual_dispatch(), private.below_autograd(), torch.set_grad_enabled(call.grad):
        fakes = [
            private.FakeTensor(mode, tensor_in(torch.UntypedStorage(each.span_bytes, device="meta"), each), each.device)
            for _, each, _ in scratch.operands(call)
        ]
        args, kwargs = arguments(call, lambda view: fakes[view.value])
        try:
            with mode:
                result = kernels.run_fake(kernel, args, kwargs)
        except Exception as error:  # noqa: BLE001  (the real kernel then gives eager's result, or eager's error)
            if isinstance(error, private.NEEDS_REAL_KERNEL):
                return f"{target} cannot tell its result's shape without running"
            return Rejected(f"{target} fails: {' '.join(str(error).split())[:300]}")
        finally:
            log.disabled = was_disabled
        if [layout_of(fake) for fake in fakes] != [view.layout for view in scratch.operands(call)]:
            return f"{target} resizes a tensor in place"
        described = _described(kernel, result, fakes)
        return (
            described
            if isinstance(described, str)
            else Shape(described[0], kernels.flops(kernel, args, kwargs, result))
        )


def _described(
    kernel: private.OpOverload, result: Any, given: Sequence[torch.Tensor], device: str = ""
) -> tuple[Any] | str:
    """The schema decides what is an operand: a few fake kernels return their input where the real one copies.

    `device` is what meta tensors stand for.
    """
    writes = bool(kernels.written_names(kernel))
    operands = {id(tensor): at for at, tensor in enumerate(given)} if writes else {}
    new = [tensor for tensor in tensors_in(result) if id(tensor) not in operands]
    if not all(tensor.layout is torch.strided and (device or tensor.device.type in ("cpu", "cuda")) for tensor in new):
        return Aliases(f"{kernel} makes a tensor that is sparse, or not on the CPU or a GPU")
    if len(set(map(private.storage_address, new))) < len(new):
        return f"the results of {kernel} share their memory"
    return (_with_specs(result, operands, device),)


def _with_specs(item: Any, operands: dict[int, int], device: str) -> Any:
    if isinstance(item, list | tuple):
        return [_with_specs(part, operands, device) for part in item]
    if not isinstance(item, torch.Tensor):
        return item
    if id(item) in operands:
        return Operand(operands[id(item)])
    device = device or "cpu" * (item.device.type == "cpu")  # only a fake tensor keeps the index of "cpu:0"
    return New(
        layout_of(item)._replace(device=device) if device else layout_of(item), private.storage_of(item).nbytes()
    )


def _leaves(item: Any) -> list[Any]:
    return [leaf for part in item for leaf in _leaves(part)] if isinstance(item, list) else [item]


def _checked(target: str, call: KernelCall, pattern: object, shape: Shape, allowance: Allowance) -> Shape | str:
    new = [leaf.layout for leaf in shape.leaves if isinstance(leaf, New)]
    is_dense = all(layout.is_contiguous for layout in (*new, *(view.layout for view in scratch.operands(call))))
    simple = len(shape.leaves) == 1 and "loss" not in target and is_dense and not call.autocast
    if not new or _trusted.get(pattern, simple):
        return shape
    return _tried(target, call, pattern, shape, allowance) or shape


def _foreign(target: str, call: KernelCall, pattern: object, allowance: Allowance) -> Shape | str | Unwatched:
    shape = _faults.get(pattern) or (
        _faked(target, call) if private.schema(find_operator(target)).returns else _NOTHING
    )
    if isinstance(shape, str):
        return str(shape) if isinstance(shape, Rejected) else shape  # it may just have no fake kernel
    if pattern in _faults and _trusted.get(pattern, True):
        return shape
    if tried := _tried(target, call, pattern, shape, allowance):
        _faults[pattern] = tried if isinstance(tried, str) else ""
        return tried
    return f"the fake kernel of {target} is wrong" if pattern in _faults else Unwatched(shape, pattern)


def _tried(target: str, call: KernelCall, pattern: object, shape: Shape, allowance: Allowance) -> Shape | str | None:
    """What the real kernel does on scratch data. None if it cannot be run."""
    new, kernel = [leaf.layout for leaf in shape.leaves if isinstance(leaf, New)], find_operator(target)
    size_bytes = sum(layout.span_bytes for layout in (*new, *(view.layout for view in scratch.operands(call))))
    whole = replace(call, results=tuple(View(0, layout) for layout in new))
    if size_bytes > allowance.max_bytes or shape.flops > allowance.max_flops or not scratch.can_run(target, whole):
        return None
    allowance.make_room()
    generator = torch.Generator(scratch.device_of(whole))
    try:
        args, kwargs = scratch.scratch_arguments(target, call, {}, generator=generator)
        run = scratch.runner(target, call, args, kwargs, generator)
        result, fault = _watched(run, kernel, args, kwargs, generator) if libraries.is_foreign(kernel) else (run(), "")
    except (RuntimeError, LookupError, ValueError, ArithmeticError, AssertionError, OSError):
        return None  # it may want special data, or more than `ulimit` allows
    if fault:
        return fault
    operands = tensors_in(args, list(kwargs.values()))
    returned = [tensor for tensor in tensors_in(result) if not kernels.written_names(kernel)]
    addresses = {*map(private.storage_address, operands)}
    if not all(is_plain(tensor) and private.storage_address(tensor) not in addresses for tensor in returned):
        _trusted[pattern] = False
        return Aliases(f"{target} returns part of an operand")
    real = _described(kernel, result, operands)
    if isinstance(real, str) or len(flat(result)) != len(shape.leaves):
        return f"{target} returns other tensors than its fake kernel" if libraries.is_foreign(kernel) else None
    _trusted.setdefault(pattern, real[0] == shape.results)
    return Shape(real[0], shape.flops)


def _watched(
    run: Callable[[], Any], kernel: private.OpOverload, args: Any, kwargs: dict[str, Any], generator: torch.Generator
) -> tuple[Any, str]:
    """Its result, and what it has done that its schema does not say."""
    named, written = kernels.bound(kernel, args, kwargs), kernels.written_names(kernel)
    spans = [span_of(tensor) for name, item in named.items() if name not in written for tensor in tensors_in(item)]
    before = [span.clone() for span in spans]
    try:
        with noting_draws(generator.device) as drawn:
            result = run()
    finally:
        for draw in drawn:
            draw.generator.set_state(draw.state)
    if not all(map(torch.equal, spans, before)):
        return result, Aliases(f"{kernel} writes to an operand that its schema only reads")
    return result, _DRAWS if drawn else ""


@lru_cache(maxsize=1024)
def kind_of(layout: Layout) -> object:
    """All of a layout but its sizes."""
    shape, stride, _, *rest = layout
    # Where strides tie, as in overlapping windows, PyTorch orders a result's dimensions by their sizes.
    steps = [(step, size) for size, step in zip(shape, stride, strict=True) if size > 1 and step]
    order = tuple(sorted(range(len(shape)), key=lambda dim: (stride[dim], stride[dim] and shape[dim]), reverse=True))
    dense = layout.span_bytes == layout.item_bytes * math.prod(shape)
    return (
        order,
        tuple([min(size, 2) * (1 if step else -1) for size, step in zip(shape, stride, strict=True)]),
        dense,
        len(dict(steps)) < len(steps) and len(set(steps)),
        layout.is_contiguous,
        *rest,
    )


def _pattern(target: str, call: KernelCall, now: switches.Switches) -> object:
    """All of a call but its sizes, and the length of a list whose tensors all get the same treatment."""
    is_foreign = libraries.is_foreign(kernel := find_operator(target))
    is_alike_for_each = target.startswith(("aten._foreach_", "aten.stack."))

    def plain(item: Any) -> Any:
        if isinstance(item, View):
            return kind_of(item.layout)
        if isinstance(item, Extent):
            return plain(item.value)
        if isinstance(item, tuple):
            is_list = is_alike_for_each and item and item is not call.args and isinstance(item[0], View)
            return frozenset(map(plain, item)) if is_list else tuple(map(plain, item))
        if is_foreign and isinstance(item, float):
            return float, bool(item)
        return masked(item) if type(item) is not int else min(item, 4) if item >= 0 else item

    return kernel, plain(call.args), plain(call.kwargs), call.grad, call.autocast, now
