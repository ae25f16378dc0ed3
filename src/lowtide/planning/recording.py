"""A step's graph without running it, for plans that are stored or studied. All state is left as it was."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lowtide import private
from lowtide.capture.call import FollowedCall
from lowtide.capture.interfaces import Use
from lowtide.capture.paths import Paths
from lowtide.capture.segment import Purpose
from lowtide.capture.state import ModulesAndOptimizers
from lowtide.core import interrupts
from lowtide.core.graph import ASSUMED_GPU, Graph
from lowtide.distributed.replicas import Replicas
from lowtide.ir import scratch
from lowtide.ir.calls import KernelCall, View
from lowtide.ir.tensors import arguments, flat, start_bytes_of, tensor_in, tensors_in
from lowtide.planning.graphs import graph_of

MAX_CHECKED_BYTES, MAX_CHECKED_FLOPS = 2**30, 5e10
"""A larger kernel is not run to check the layouts of its results."""


def record(
    function: Callable[..., Any],
    state: ModulesAndOptimizers,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    name: str = "",
    ranks: int = 1,
    device: str = "cpu",
) -> Graph:
    """The weights need no data. Two settings give a graph that can be planned but not run, for absent hardware.

    With `ranks` above one, plain modules are recorded as if DistributedDataParallel wrapped them, on one of that many
    ranks. With `device="cuda"`, a step whose tensors are all on the CPU is recorded as if they were on a GPU.
    """
    return interrupts.held(_record, function, state, args, kwargs, name, ranks, device)


def _record(
    function: Callable[..., Any],
    state: ModulesAndOptimizers,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    name: str,
    ranks: int,
    device: str,
) -> Graph:
    call = _Recording(state, Paths(), Purpose.RECORD, MAX_CHECKED_BYTES, MAX_CHECKED_FLOPS)
    tensors = [*call.declared.tensors, *tensors_in(private.tree_leaves((args, kwargs)))]
    call.assumes_gpu = device == ASSUMED_GPU and not any(tensor.is_cuda for tensor in tensors)
    plain = [item for item in state if isinstance(item, nn.Module)]
    try:
        result = call.follow(function, args, kwargs, Replicas(call, plain, ranks))
        with call.follower.own_work():
            segment = call.segment
            graph, _ = graph_of(segment, segment.nodes(), segment.tracker.alive(), name, call.assumes_gpu)
        del result
        return graph
    finally:
        call.undo()
        call.close()


class _Recording(FollowedCall):
    """It runs only the kernels behind a value that is read, such as whether a mask hides anything."""

    def launch(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def end_segment(self) -> None:
        raise AssertionError("a recording refuses whatever would end its segment")

    def values_for(self, used: Sequence[Use]) -> Sequence[torch.Tensor]:
        segment, bases = self.segment, dict[int, tuple[torch.UntypedStorage, int]]()

        def tensor(view: View) -> torch.Tensor:
            if view.value not in bases:
                given = segment.collect_outside()[view.value]
                storage = private.storage_of(given)
                bases[view.value] = (
                    storage.clone() if segment.flow.written_at[view.value] else storage,
                    start_bytes_of(given),
                )
            return tensor_in(bases[view.value][0], view.layout, bases[view.value][1])

        sizes_bytes = segment.sizes_bytes()
        for needed in segment.nodes(segment.flow.needed_for(each.number for each in used)):
            call = segment.call_of(needed)
            assert isinstance(call, KernelCall)
            generator = torch.Generator(scratch.device_of(call))
            if draw := segment.payloads.get(needed.position):
                generator.set_state(draw.state)
            results = scratch.runner(needed.form.target, call, *arguments(call, tensor, generator), generator)()
            for view, result in zip(call.results, flat(results), strict=True):
                if view:
                    bases[view.value] = torch.UntypedStorage(int(sizes_bytes[view.value]), device=result.device), 0
                    tensor(view).copy_(result)
        return [tensor(View(each.number, each.layout)) for each in used]
