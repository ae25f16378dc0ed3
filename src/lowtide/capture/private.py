"""Every private PyTorch API that lowtide uses, so that an upgrade has one place to look."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.utils._foreach_utils
from torch._C._dynamo.guards import TensorGuards
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import SUPPORTED_NODES, tree_leaves, tree_map_only

__all__ = [
    "SUPPORTED_NODES",
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "UnsupportedOperatorException",
    "tree_leaves",
    "tree_map_only",
]

GLOBAL_MODULE_HOOKS = tuple(
    hooks for name, hooks in vars(torch.nn.modules.module).items() if name.startswith("_global_") and "hooks" in name
)
BACKWARD = "_engine_run_backward"
"""The function of `torch.autograd` that every backward goes through."""
FOREACH_TYPES = torch.utils._foreach_utils, "_foreach_supported_types"
"""The list of exact tensor types for which gradient clipping takes its foreach kernels."""
RNN_OWNERS = torch, torch._VF
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention
LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
TensorBase = torch._C.TensorBase
active_modes = _get_current_dispatch_mode_stack
unrecorded = _disable_current_modes
set_grad_enabled = torch._C._set_grad_enabled
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
without_autocast = torch._C._DisableAutocast
negated_view = torch._neg_view


def schema(operator: OpOverload) -> Any:
    return operator._schema


def entry_point(operator: OpOverload) -> Any:
    """The compiled callable, without the Python wrapper."""
    return operator._op


def bindings(operator: OpOverload) -> list[Any]:
    """The generated Python functions and methods of the same name."""
    owners = (torch._C._VariableFunctions, torch._C._nn, TensorBase) if operator.namespace == "aten" else ()
    return [found for owner in owners if callable(found := getattr(owner, operator.overloadpacket.__name__, None))]


def present_dispatch() -> Callable[[], Any]:
    """Makes a context that brings back this thread's dispatch keys as they are now."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return partial(torch._C._ForceDispatchKeyGuard, *keys)


@cache
def is_composite(operator: OpOverload, backend: str = "CPU") -> bool:
    """Whether eager runs it as other operators. A few, such as `silu_backward`, have a kernel of their own too."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return has("CompositeImplicitAutograd") and not any(map(has, (backend, "CompositeExplicitAutograd")))


def run_composite(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Eager's own C++ decomposition; `decompose` would prefer a Python one, with other bits."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def identity(held: torch.UntypedStorage | torch.Generator) -> int:
    """The address of the C++ object, which several Python objects may wrap."""
    return held._cdata  # type: ignore[union-attr]


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_versions(tensors: Sequence[torch.Tensor], versions: Sequence[int]) -> None:
    changed = [(tensor, was) for tensor, was in zip(tensors, versions, strict=True) if version(tensor) != was]
    torch._C._autograd._unsafe_set_version_counter(tuple(t for t, _ in changed), tuple(was for _, was in changed))


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def autograd_node_number() -> int:
    """In backward, the running node's number; in forward, the number of the node that was made last."""
    node = torch._C._current_autograd_node()
    return torch.autograd._get_sequence_nr() - 1 if node is None else node._sequence_nr()


def layout_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A compiled test that other tensors have these types, shapes, strides, dtypes, devices and flags."""
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[arg-type]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    own = getattr(optimizer, "_optimizer_step_pre_hooks", None) or getattr(
        optimizer, "_optimizer_step_post_hooks", None
    )
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


@contextmanager
def global_step_hooks(*pre_hooks: Any) -> Iterator[None]:
    """Run with only these global optimizer hooks."""
    saved: list[tuple[Any, Any]] = [
        (hooks, dict(hooks)) for hooks in (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
    ]
    for hooks, _ in saved:
        hooks.clear()
    _global_optimizer_pre_hooks.update((-1 - number, hook) for number, hook in enumerate(pre_hooks))
    try:
        yield
    finally:
        for hooks, content in saved:
            hooks.clear()
            hooks.update(content)


def kernel_switches() -> tuple[Any, ...]:
    """Global switches that choose kernels, and so change a graph or its costs."""
    return (
        torch._C._get_mkldnn_enabled(),
        torch._C._get_cudnn_enabled(),
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        *((torch._C._get_cudnn_sdp_enabled(), *cudnn_switches()) if torch.cuda.is_initialized() else ()),
    )


def cudnn_switches() -> tuple[bool, ...]:
    """A convolution reads these when it runs, not when it is recorded."""
    return torch._C._get_cudnn_enabled(), torch._C._get_cudnn_benchmark(), torch._C._get_cudnn_deterministic()


class AllocationEvent(NamedTuple):
    address: int
    size_bytes: int
    """Zero for a free."""
    allocated_bytes: int
    reserved_bytes: int


def allocation_events(profiler: Any, device: torch.device) -> list[AllocationEvent]:
    """A finished profiler's allocations and frees on this device, in order, with the allocator's totals after each."""
    found, pending = [], list(reversed(profiler.kineto_results.experimental_event_tree()))
    while pending:
        event = pending.pop()
        pending += reversed(event.children)
        if event.tag == torch._C._profiler._EventType.Allocation and event.extra_fields.device == device:
            found.append((event.start_time_ns, event.extra_fields))
    found.sort(key=lambda pair: pair[0])
    return [AllocationEvent(e.ptr, max(0, e.alloc_size), e.total_allocated, e.total_reserved) for _, e in found]
