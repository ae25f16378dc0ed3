"""A step's graph without running it, for plans that are stored or studied. All state is left as it was."""

from collections.abc import Callable
from typing import Any

from lowtide.capture.segment import Purpose
from lowtide.capture.state import ModulesAndOptimizers
from lowtide.core.budget import Budget
from lowtide.core.graph import ASSUMED_GPU, Graph
from lowtide.ir.tensors import tensors_in
from lowtide.planning.graphs import graph_of
from lowtide.planning.planner import Planner
from lowtide.private import tree_leaves
from lowtide.runtime.execution import Execution
from lowtide.runtime.programs import Programs

MAX_CHECKED_BYTES, MAX_CHECKED_FLOPS = 2**30, 5e10
"""A larger kernel is not run to check the layouts of its results."""


def record(
    function: Callable[..., Any],
    state: ModulesAndOptimizers,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    name: str = "",
    ranks: int = 1,
    device: str = "cpu",
) -> Graph:
    """The weights need no data. Two settings give a graph that can be planned but not run, for absent hardware.

    With `ranks` above one, plain modules are recorded as if DistributedDataParallel wrapped them, on one of that many
    ranks. With `device="cuda"`, a step whose tensors are all on the CPU is recorded as if they were on a GPU.
    """
    limits = MAX_CHECKED_BYTES, MAX_CHECKED_FLOPS
    execution = Execution(state, Programs(), Planner(Budget(), False, 0), name, Purpose.RECORD, check_limits=limits)
    tensors = [*execution.declared.tensors, *tensors_in(tree_leaves((args, kwargs)))]
    execution.assumes_gpu = device == ASSUMED_GPU and not any(tensor.is_cuda for tensor in tensors)
    try:
        result = execution.follow(function, args, kwargs, ranks)
        with execution.follower.own_work():
            segment = execution.segment
            graph, _ = graph_of(segment, segment.node.path(), segment.tracker.alive(), name, execution.assumes_gpu)
        del result
        return graph
    finally:
        execution.undo()
        execution.close()
