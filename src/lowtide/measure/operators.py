"""Measures one operator alone, on scratch tensors, so that a model too large to run can still be profiled."""

import ctypes
import math
import mmap
import re
import statistics
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from lowtide.capture import private, shortcuts
from lowtide.capture.calls import (
    GeneratorNumber,
    Layout,
    View,
    arguments,
    decode,
    find_operator,
    flat_results,
    start_bytes_of,
    views,
)
from lowtide.capture.kernels import WRITERS
from lowtide.capture.optimizers import probe_rows, scratch_optimizer
from lowtide.core.costs import Cost, Request
from lowtide.core.graph import Graph, Operator, allocation_bytes
from lowtide.device.arena import SYSTEM, Script
from lowtide.device.interface import Device
from lowtide.measure.allocations import FOREVER, Allocation, aligned, arrange, traced

ENOUGH_S = 0.2
"""Repeats stop once they have taken this long: a slow kernel's time varies little."""
SLOW_S = 0.3
"""A kernel whose first run took this long gets no further warm-up, and one timed run."""
UNTOUCHED_BYTES = 64 * 2**20
"""Beside a real model, an input this large is left as untouched pages, since profiling counts against the budget."""
_TAKES_ZEROS = re.compile(
    r"embedding(_dense_backward)?|nll_loss.*|.*max_pool.*|.*attention.*|.*batch_norm.*|native_dropout_backward"
    r"|index(_select|_add|_put)?|gather|scatter(_add)?|to_copy|copy|fill|zero|cat|sum|cumsum|any|all|tri[lu]"
)


Weights = Mapping[int, torch.Tensor] | None
"""A real model's tensors by storage, which are read in place of a scratch copy. None for a stored graph."""


@dataclass(frozen=True)
class Measurement:
    cost: Cost
    real_results: tuple[tuple[Layout, int] | None, ...] | None = None
    """The layout and storage size of each result, where the graph has one of them wrong."""


def measure_kernel(
    graph: Graph, operator: Operator, device: Device, warm_up: int, repeats: int, weights: Weights
) -> Measurement:
    try:
        return _measure_kernel(graph, operator, device, warm_up, repeats, weights, integer=0)
    except RuntimeError:  # zero is a valid index, and not a valid divisor or count
        if device.asynchronous:  # where one may not be a valid index, and nothing could run after that
            raise
        return _measure_kernel(graph, operator, device, warm_up, repeats, weights, integer=1)


def _measure_kernel(
    graph: Graph, operator: Operator, device: Device, warm_up: int, repeats: int, weights: Weights, integer: int
) -> Measurement:
    scratch: dict[int, torch.UntypedStorage] = {}
    written = {old for old, _ in operator.writes}

    def resolve(found: View | GeneratorNumber) -> Any:
        if isinstance(found, GeneratorNumber):
            return torch.Generator(next(views(operator.call)).layout.device)
        # A new batch norm's weights are ones and zeros, which would hide a shortcut's rounding.
        own = found.value in written or operator.target == shortcuts.TARGET
        real = None if own or not weights else weights.get(graph.values[found.value])
        if real is not None:
            return found.layout.view(real.untyped_storage(), start_bytes_of(real))
        if found.value not in scratch:
            size_bytes = graph.sizes_bytes[found.value]
            free = weights is not None and size_bytes >= UNTOUCHED_BYTES and not own and not integer
            free &= found.layout.device.type == "cpu"
            scratch[found.value] = _untouched(size_bytes) if free else _filled(size_bytes, found.layout, integer)
        return found.layout.view(scratch[found.value])

    args, kwargs = arguments(operator.call, resolve)
    kernel = private.entry_point(find_operator(operator.target))

    def run() -> Any:
        with torch.set_grad_enabled(operator.call.get("grad", False)):
            return kernel(*args, **kwargs)

    if device.asynchronous:  # a library's first call tries several algorithms, and takes a workspace for good
        run()
    start_s = time.perf_counter()
    result, allocations = traced(run, device)
    if time.perf_counter() - start_s > SLOW_S:
        warm_up = repeats = 1
    expected, tensors = decode(operator.call["results"]), flat_results(result)
    real = tuple(
        (Layout.of(tensor), tensor.untyped_storage().nbytes()) if view and tensor is not None else None
        for view, tensor in zip(expected, tensors, strict=True)
    )
    slots = {
        tensor.untyped_storage().data_ptr(): operator.makes.index(view.value)
        for view, tensor in zip(expected, tensors, strict=True)
        if view and tensor is not None and tensor.untyped_storage().nbytes() <= graph.sizes_bytes[view.value]
    }
    agrees = all(
        (_essence(found[0]), allocation_bytes(found[1], graph.device))
        == (_essence(view.layout), graph.sizes_bytes[view.value])
        for view, found in zip(expected, real, strict=True)
        if found
    )
    notes = shortcuts.take_notes(args[1], *tensors[1:]) if shortcuts.applies(operator.target, args) else None
    expected_bits = notes and _bits(tensors[0])
    del result, tensors
    requests, workspace_bytes = arrange(allocations, slots, borrow=operator.target not in WRITERS)
    unplanned_bytes = sum(request.size_bytes for request in requests if request.offset_bytes is None)
    rooms = [graph.sizes_bytes[value] for value in operator.makes]
    time_s = _time_s(device, run, requests, [*rooms, workspace_bytes], warm_up - 1, repeats)
    cost = Cost(time_s, workspace_bytes + aligned(unplanned_bytes), True, requests)
    if notes and agrees:
        redo = partial(shortcuts.redo, args[0], args[2], notes)
        with torch.no_grad():
            if _bits(redo()[0]) == expected_bits:
                cost = replace(
                    cost, shortcut_s=min(time_s, _time_s(device, redo, requests, [*rooms, workspace_bytes], 0, repeats))
                )
    return Measurement(cost, None if agrees else real)


def measure_update(
    kind: type[torch.optim.Optimizer], options: dict[str, Any], layouts: list[Layout], device: Device, repeats: int
) -> Cost:
    """One update of such parameters, once their state exists. A large parameter is scaled up from a few of its rows."""
    runs: list[tuple[int, float, list[Allocation]]] = []

    def sizes(first: Layout) -> list[int]:
        optimizer = scratch_optimizer(kind, options, [first] * len(layouts))
        optimizer.step()
        _, allocations = traced(optimizer.step, device)
        requests, workspace_bytes = arrange(allocations, {}, borrow=False)
        runs.append(
            (
                math.prod(first.shape),
                _time_s(device, optimizer.step, requests, [workspace_bytes], 0, repeats),
                allocations,
            )
        )
        return [allocation.size_bytes for allocation in allocations]

    full_sizes = probe_rows(layouts[0], sizes)
    elements, time_s, allocations = runs[-1]
    if elements != math.prod(layouts[0].shape):
        per_element_s = max(time_s - runs[0][1], time_s / 3) / (elements - runs[0][0])
        time_s += per_element_s * (math.prod(layouts[0].shape) - elements)
    full = [replace(allocation, size_bytes=size) for allocation, size in zip(allocations, full_sizes, strict=True)]
    requests, workspace_bytes = arrange(full, {}, borrow=False)
    replaced_bytes = sum(allocation.size_bytes for allocation in full if allocation.freed == FOREVER)
    return Cost(time_s, workspace_bytes + aligned(replaced_bytes), True, requests)


def takes_any_data(operator: Operator) -> bool:
    """Whether scratch data cannot fail an assertion inside the kernel: its integers are zeros, and its masks true."""
    if "assert" in operator.target:
        return False
    given = views([operator.call["args"], operator.call["kwargs"]])
    if all(view.layout.dtype.is_floating_point for view in given):
        return True
    kernel = find_operator(operator.target)
    return torch.Tag.pointwise in kernel.tags or bool(_TAKES_ZEROS.fullmatch(kernel.overloadpacket.__name__.strip("_")))


def operand_bytes(graph: Graph, operator: Operator) -> int:
    """What measuring a kernel allocates, before its workspace."""
    return sum(graph.sizes_bytes[value] for value in {view.value for view in views(operator.call)})


def _bits(tensor: torch.Tensor) -> tuple[Layout, int]:
    storage = tensor.untyped_storage()
    return Layout.of(tensor), zlib.crc32((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))


def _essence(layout: Layout) -> Layout:
    """Without the strides that address nothing."""
    empty = 0 in layout.shape
    return layout._replace(
        stride=tuple(s for n, s in zip(layout.shape, layout.stride, strict=True) if n > 1 and not empty)
    )


def _untouched(size_bytes: int) -> torch.UntypedStorage:
    """Zeros that take no memory while they are only read."""
    return torch.frombuffer(mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8).untyped_storage()


def _filled(size_bytes: int, layout: Layout, integer: int) -> torch.UntypedStorage:
    """Varied numbers between 0 and 1, which are valid as probabilities, logarithms and divisors."""
    flat = torch.empty(-(-size_bytes // layout.dtype.itemsize), dtype=layout.dtype, device=layout.device)
    if not layout.dtype.is_floating_point:
        return flat.fill_(layout.dtype is torch.bool or integer).untyped_storage()
    pattern = (
        torch.rand(4093, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu") * 0.8 + 0.1
    )
    whole = len(flat) - len(flat) % len(pattern)
    flat[:whole].view(-1, len(pattern)).copy_(pattern)
    flat[whole:].copy_(pattern[: len(flat) - whole])
    return flat.untyped_storage()


def _time_s(
    device: Device, run: Callable[[], Any], requests: tuple[Request, ...], rooms: list[int], warm_up: int, repeats: int
) -> float:
    """The median time as a plan will run it: in arena pages that are already resident. The last room is workspace."""
    starts = [sum(map(aligned, rooms[:at])) for at in range(len(rooms) + 1)]
    script = Script(
        (
            r.size_bytes,
            SYSTEM if r.offset_bytes is None else starts[-2 if r.result is None else r.result] + r.offset_bytes,
        )
        for r in requests
    )
    native, times_s = device.arena(), list[float]()
    try:
        if native:
            ctypes.memset(native.reserve(starts[-1]), 0, starts[-1])
        while len(times_s) < warm_up + repeats and sum(times_s[warm_up:]) < ENOUGH_S:
            if native:
                native.arm(script.address)
            times_s.append(device.time_s(run))
    finally:
        if native:
            native.arm(None)
            native.release()
    return statistics.median_low(times_s[warm_up:])
