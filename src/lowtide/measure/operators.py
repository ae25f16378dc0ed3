"""Measures one operator alone, on scratch tensors, so that a model too large to run can still be profiled."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from lowtide import private
from lowtide.core.costs import Cost, Request
from lowtide.core.graph import Graph, Operator, allocation_bytes
from lowtide.device.arena import SYSTEM, Script
from lowtide.device.interface import Device
from lowtide.ir import batch_norm, scratch, workspaces
from lowtide.ir.calls import KernelCall, Layout, UpdateCall, views
from lowtide.ir.kernels import WRITERS
from lowtide.ir.optimizers import probe_rows, scratch_step
from lowtide.ir.tensors import bytes_of, checksum, find_operator, flat, layout_of
from lowtide.measure.allocations import FOREVER, Allocation, aligned, arrange, traced
from lowtide.measure.load import time_under_load_s

ENOUGH_S = 0.2
"""Repeats stop once they have taken this long: a slow kernel's time varies little."""
SLOW_S = 0.3
"""A kernel whose first run took this long gets no further warm-up, and one timed run."""


Weights = Mapping[int, torch.Tensor] | None
"""A real model's tensors by storage, which are read in place of a scratch copy. None for a stored graph."""


@dataclass(frozen=True)
class Measurement:
    cost: Cost
    real_results: tuple[tuple[Layout, int] | None, ...] | None = None
    """The layout and storage size of each result, where the graph has one of them wrong."""
    was_busy: bool = False


@dataclass(frozen=True)
class Timing:
    warm_up: int
    repeats: int
    is_busy: bool = False


def measure_kernel(graph: Graph, operator: Operator, device: Device, timing: Timing, weights: Weights) -> Measurement:
    try:
        return _measure_kernel(graph, operator, device, timing, weights, integer=0)
    except RuntimeError:  # zero is a valid index, and not a valid divisor or count
        # On a GPU, or in another library, one may not be a valid index, and nothing could run after that.
        if device.asynchronous or not operator.target.startswith("aten."):
            raise
        return _measure_kernel(graph, operator, device, timing, weights, integer=1)


def _measure_kernel(
    graph: Graph, operator: Operator, device: Device, timing: Timing, weights: Weights, integer: int
) -> Measurement:
    call = operator.call
    assert isinstance(call, KernelCall)
    if (
        weights is not None
    ):  # a new batch norm's weights are ones and zeros, which would hide a recomputation's rounding
        usable = () if operator.target == batch_norm.TARGET else operator.reads
        weights = {value: weights[graph.values[value]] for value in usable if graph.values[value] in weights}
    generator = torch.Generator(scratch.device_of(call))
    args, kwargs = scratch.scratch_arguments(operator.target, call, weights, integer, generator)
    run = scratch.runner(operator.target, call, args, kwargs, generator)
    # A fused run compiles first, and a library may make tables.
    # A GPU library's first call tries several algorithms, and takes a workspace for good.
    if device.asynchronous or not operator.target.startswith("aten."):
        run()
    start_s = time.perf_counter()
    result, allocations = traced(run, device)
    if time.perf_counter() - start_s > SLOW_S:
        timing = replace(timing, warm_up=1, repeats=1)
    expected, tensors = call.results, flat(result)
    real = tuple(
        (layout_of(tensor), private.storage_of(tensor).nbytes()) if view and tensor is not None else None
        for view, tensor in zip(expected, tensors, strict=True)
    )
    slots = {
        private.storage_of(tensor).data_ptr(): operator.makes.index(view.value)
        for view, tensor in zip(expected, tensors, strict=True)
        if view and tensor is not None and private.storage_of(tensor).nbytes() <= graph.sizes_bytes[view.value]
    }
    agrees = all(
        (found[0].addressing(), allocation_bytes(found[1], graph.device))
        == (view.layout.addressing(), graph.sizes_bytes[view.value])
        for view, found in zip(expected, real, strict=True)
        if view and found
    )
    kept = batch_norm.keep_statistics(args[1], *tensors[1:]) if batch_norm.applies(operator.target, args) else None
    expected_bits = kept and _bits(tensors[0])
    del result, tensors
    requests, workspace_bytes = arrange(allocations, slots, operator.target not in WRITERS, graph.device)
    unplanned_bytes = sum(request.size_bytes for request in requests if request.offset_bytes is None)
    unplanned_bytes += workspaces.hidden_bytes(find_operator(operator.target), args, kwargs)
    rooms = [graph.sizes_bytes[value] for value in operator.makes]
    time_s, launch_s = _times_s(device, run, requests, [*rooms, workspace_bytes], timing.warm_up - 1, timing)
    cost = Cost(time_s, workspace_bytes + aligned(unplanned_bytes, graph.device), True, requests, launch_s=launch_s)
    if kept and agrees:
        recompute = partial(batch_norm.recompute, args[0], args[2], kept)
        with torch.no_grad():
            if _bits(recompute()[0]) == expected_bits:
                shortcut_s, _ = _times_s(device, recompute, requests, [*rooms, workspace_bytes], 0, timing)
                cost = replace(cost, shortcut_s=min(time_s, shortcut_s))
    return Measurement(cost, None if agrees else real)


def measure_update(call: UpdateCall, device: Device, timing: Timing) -> Cost:
    """The update of one parameter, once its state exists. A large parameter is scaled up from a few of its rows."""
    ((parameter, options, *_),) = call.members
    whole = parameter.layout._replace(offset=0)
    layout = whole._replace(shape=(call.rows, *whole.shape[1:])) if call.rows else whole
    runs: list[tuple[int, float, list[Allocation]]] = []

    def sizes(first: Layout) -> list[int]:
        _, step = scratch_step(call.optimizer, options, [first])
        step()
        _, allocations = traced(step, device)
        requests, workspace_bytes = arrange(allocations, {}, False, whole.device)
        time_s, _ = _times_s(device, step, requests, [workspace_bytes], 0, timing)
        runs.append((math.prod(first.shape), time_s, allocations))
        return [allocation.size_bytes for allocation in allocations]

    full_sizes = probe_rows(layout, sizes)
    elements, time_s, allocations = runs[-1]
    if elements != math.prod(layout.shape):
        per_element_s = max(time_s - runs[0][1], time_s / 3) / (elements - runs[0][0])
        time_s += per_element_s * (math.prod(layout.shape) - elements)
    full = [replace(allocation, size_bytes=size) for allocation, size in zip(allocations, full_sizes, strict=True)]
    requests, workspace_bytes = arrange(full, {}, False, whole.device)
    replaced_bytes = sum(allocation.size_bytes for allocation in full if allocation.freed == FOREVER)
    pieces = whole.shape[0] / call.rows if call.rows else 1
    return Cost(time_s * pieces, workspace_bytes + aligned(replaced_bytes, whole.device), True, requests)


def operand_bytes(graph: Graph, operator: Operator) -> int:
    """What measuring a kernel allocates, before its workspace."""
    return sum(graph.sizes_bytes[value] for value in {view.value for view in views(operator.call)})


def _bits(tensor: torch.Tensor) -> tuple[Layout, int]:
    return layout_of(tensor), checksum(bytes_of(private.storage_of(tensor)))


def _times_s(
    device: Device,
    run: Callable[[], Any],
    requests: tuple[Request, ...],
    rooms: list[int],
    warm_up: int,
    timing: Timing,
) -> tuple[float, float]:
    """The median time as a plan will run it, and what it takes the host to queue it, where that is another thing.

    On the CPU it runs in arena pages that are already resident. The last room is workspace.
    """
    starts = [sum(aligned(room, "cpu") for room in rooms[:at]) for at in range(len(rooms) + 1)]
    script = Script(
        (
            r.size_bytes,
            SYSTEM if r.offset_bytes is None else starts[-2 if r.result is None else r.result] + r.offset_bytes,
        )
        for r in requests
    )
    native, times_s, launches_s = device.arena(), list[float](), list[float]()
    native = native if native and native.has_pages else None

    def launch() -> None:
        start_s = time.perf_counter()
        run()
        launches_s.append(time.perf_counter() - start_s)

    try:
        if native:
            native.reserve(starts[-1])
            native.arm((whole := Script([(starts[-1], 0)])).address)
            torch.empty(starts[-1], dtype=torch.uint8, device="cpu").zero_()  # another thread's plan may be using it
            del whole
        while len(times_s) < warm_up + timing.repeats and sum(times_s[warm_up:]) < ENOUGH_S:
            if native:
                native.arm(script.address)
            times_s.append(time_under_load_s(device, launch) if timing.is_busy else device.time_s(launch))
    finally:
        if native:
            native.arm(None)
            native.release()
    return statistics.median_low(times_s[warm_up:]), min(launches_s) * device.asynchronous
