"""Every private PyTorch API that lowtide uses, so that an upgrade has one place to look."""

import ctypes
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo.eval_frame
import torch._tensor_str
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import SUPPORTED_NODES, tree_leaves, tree_map_only

__all__ = [
    "SUPPORTED_NODES",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "TorchDispatchMode",
    "tree_leaves",
    "tree_map_only",
]

BACKWARD = "_engine_run_backward"
"""The function of `torch.autograd` that every backward goes through."""
BEFORE_FORWARD, AFTER_FORWARD = "_pre_forward", "_post_forward"
"""The methods that do all of DDP's own work in a forward. Unlike `forward`, nobody holds on to them."""
RNN_OWNERS = torch, torch._VF
UNPACK_SEQUENCES = torch._VF, "_pad_packed_sequence"
TENSOR_TEXT = torch._tensor_str, "_tensor_str"
"""The function that formats a tensor's elements."""
SHARING_METHODS = "_share_fd_cpu_", "_share_filename_cpu_", "_share_cuda_"
"""Those of a storage that let another process see it."""
TRITON_TRIAL = "_bench"
"""The method with which Triton's tuner times one configuration."""
COMPILER_CALLBACK = torch._dynamo.eval_frame, "_callback_from_stance"
"""The function that tells a compiled function, at each call, how to run. None means as plain Python."""
NEEDS_REAL_KERNEL = (
    NotImplementedError,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
OPERATORS = OpOverload, OpOverloadPacket, CustomOpDef
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention
TensorBase = torch._C.TensorBase
storage_of = TensorBase.untyped_storage
without_modes = _disable_current_modes
is_profiling = torch._C._autograd._profiler_enabled
show_to_profiler = torch._C._autograd._enable_record_function
set_grad_enabled = torch._C._set_grad_enabled
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
without_autocast = torch._C._DisableAutocast
without_torch_function = torch._C.DisableTorchFunction
negated_view = torch._neg_view
push_mode, pop_mode = torch._C._push_on_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack
storage_address = torch._C._storage_address  # type: ignore[attr-defined]
PLACE_LOADED_STATE = "_process_value_according_to_param_policy"
data_address = torch.UntypedStorage.data_ptr
CAN_SWAP_DATA = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
"""False in PyTorch 2.11."""
has_storage = torch._C._has_storage
reference_count: Callable[[torch.Tensor], int] = TensorBase._use_count  # type: ignore[attr-defined]
set_allocator_settings = torch._C._accelerator_setAllocatorSettings
spin = torch.cuda._sleep
"""Keeps the GPU's current stream busy for this many clock cycles."""
parameters_of, buffers_of, children_of = map(attrgetter, ("_parameters", "_buffers", "_modules"))
"""A module's live tables."""
Switch = tuple[Callable[[], Any], Callable[[Any], Any]]
"""A getter and a setter."""

_OTHER_FORMULAS = (
    "ProdBackward",
    "CumprodBackward",
    "MaskedFillBackward1",
    "OrmqrBackward",
    "LinalgHouseholderProduct",
)
_Key = torch._C.DispatchKey
_TRACKER_KEY: Any = torch._C._parse_dispatch_key("Fake")
_USUAL_KEYS = torch._C.DispatchKeySet(_Key.BackendSelect).add(_Key.ADInplaceOrView)
_AUTOCAST_KEYS = torch._C.DispatchKeySet(_Key.AutocastCPU).add(_Key.AutocastCUDA)
_NO_KEYS = _USUAL_KEYS - _USUAL_KEYS
_AUTOGRAD_KEYS = _NO_KEYS.add(_Key.AutogradFunctionality).add(_Key.AutogradOther).add(_Key.AutogradNestedTensor)
_BARE_EXCLUDED = (
    (_AUTOCAST_KEYS | _AUTOGRAD_KEYS).add(_Key.ADInplaceOrView).add(_Key.Python).add(_Key.PythonTLSSnapshot)
)


def usual_dispatch() -> Any:
    """A context with the dispatch keys of a new thread: nothing is followed, and no autocast or transform applies."""
    return torch._C._ForceDispatchKeyGuard(_USUAL_KEYS, _AUTOCAST_KEYS)


def bare_dispatch() -> Any:
    """A context in which an operator goes straight to its kernel."""
    return torch._C._ForceDispatchKeyGuard(_USUAL_KEYS, _BARE_EXCLUDED)


def tracker_dispatch() -> Any:
    """A context in which an operator goes straight to the compiled tracker's key."""
    return torch._C._ForceDispatchKeyGuard(_USUAL_KEYS.add(_TRACKER_KEY), _BARE_EXCLUDED)


def kernel_dispatch(counts_versions: bool = False) -> Any:
    """A context with the dispatch keys that a kernel finds in eager, where autocast is off."""
    excluded = _AUTOCAST_KEYS | _AUTOGRAD_KEYS
    return torch._C._ForceDispatchKeyGuard(
        _USUAL_KEYS, excluded if counts_versions else excluded.add(_Key.ADInplaceOrView)
    )


def autocast_at_entry(operator: OpOverload) -> tuple[bool, bool]:
    """Inside a dispatch mode: whether this kernel would find autocast on, for the CPU and for CUDA."""
    with torch.overrides.enable_reentrant_dispatch():
        cpu, cuda = (
            torch.is_autocast_enabled(kind.lower()) and not _has_kernel(operator, f"Autocast{kind}")
            for kind in ("CPU", "CUDA")
        )
    return cpu, cuda


def without_tracker() -> Any:
    """A context in which operators pass by the compiled tracker."""
    return torch._C._ExcludeDispatchKeyGuard(_NO_KEYS.add(_TRACKER_KEY))


def schema(operator: OpOverload) -> Any:
    return operator._schema


def entry_point(operator: OpOverload) -> Any:
    """The compiled callable, without the Python wrapper."""
    return operator._op


@cache
def is_composite(operator: OpOverload, backend: str = "CPU") -> bool:
    """Whether eager runs it as other operators. A few, such as `silu_backward`, have a kernel of their own too."""
    has = partial(_has_kernel, operator)
    return has("CompositeImplicitAutograd") and not any(map(has, (backend, "CompositeExplicitAutograd")))


def _has_kernel(operator: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def has_fake_kernel(operator: OpOverload) -> bool:
    return _has_kernel(operator, "Meta")


def has_native_kernel(operator: OpOverload) -> bool:
    """Whether C++ has registered all of its kernels for the CPU and for CUDA."""
    keys = r"^(?:CPU|CUDA|CompositeExplicitAutograd\w*)(?:\[alias\])?: registered at (.*?):\d+"
    files = re.findall(keys, torch._C._dispatch_dump(operator.name()), re.MULTILINE)
    return bool(files) and all(Path(file).suffix in (".cpp", ".cc", ".cxx", ".cu", ".h", ".hip") for file in files)


def has_effects(operator: OpOverload) -> bool:
    """Whether its author has said that it does more than compute."""
    from torch._higher_order_ops import effects

    return effects._get_effect(operator) is not None


def namespace_of(operator: Any) -> str:
    """Of any of `OPERATORS`."""
    if isinstance(operator, OpOverloadPacket):
        return operator._qualified_op_name.partition("::")[0]
    return operator._namespace


def count_compiled_frame() -> None:
    """Inside a function from `torch.compile(fullgraph=True)`, which since 2.12 raises if it has compiled nothing."""
    put = getattr(torch._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None)
    if put and (count := put(-1)) >= 0:
        put(count + 1)


def run_composite(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Eager's own C++ decomposition; `decompose` would prefer a Python one, with other bits."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def identity(generator: torch.Generator) -> int:
    """The address of the C++ object, which several Python objects may wrap."""
    return generator._cdata  # type: ignore[attr-defined]


def is_dtensor(item: object) -> bool:
    return isinstance(item, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_of(tensor: Any) -> torch.Tensor:
    """A DTensor's own tensor on this rank, and no view of that. Any other is itself."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def sharded_like(like: Any, local: torch.Tensor) -> torch.Tensor:
    return type(like)(local, like._spec, requires_grad=False) if is_dtensor(like) else local


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def address_of(storage: torch.UntypedStorage) -> int:
    """What `storage_address` gives for its tensors."""
    return storage._cdata


def has_accumulator(tensor: torch.Tensor) -> bool:
    """Whether autograd's node for this leaf's gradient exists, and so holds it."""
    if not (tensor.requires_grad and tensor.is_leaf) or tensor.is_inference():
        return False
    count = reference_count(tensor)
    with usual_dispatch(), torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(tensor).node
    return node is not None and reference_count(tensor) == count


def tensor_count(storage: torch.UntypedStorage) -> int:
    """How many tensors, and other holders in C++, it has."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def saved_behind(nodes: Iterable[Any]) -> Iterator[Any]:
    """The handles of all that these autograd nodes, and those before them, keep for backward."""
    waiting, seen = list(nodes), set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            for name in _saved_names(node.__class__):
                with suppress(RuntimeError):  # backward has freed them
                    yield from tree_leaves(getattr(node, name))


@cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def hollow_out(storage: torch.UntypedStorage, size_bytes: int) -> None:
    """Free its bytes, and give it this size."""
    swap_data(storage, storage_at(0, storage.device, size_bytes))


def storage_at(address: int, device: torch.device, size_bytes: int) -> Any:
    """A storage that does not own its bytes."""
    return torch._C._construct_storage_from_data_pointer(address, device, size_bytes)


def allocator_settings() -> str:
    """The latest that CUDA's allocator was given, by the environment or at run time."""
    if get := getattr(torch._C, "_accelerator_getAllocatorSettings", None):
        return get()
    return torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]  # PyTorch 2.11


def end_allocating_to_pool(device_index: int, pool: Any) -> None:
    torch._C._cuda_endAllocateToPool(device_index, pool)


def forbid_access(storage: torch.UntypedStorage, message: str) -> None:
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def swap_data(one: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    one._swap_data_ptr_(other)  # type: ignore[attr-defined]


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_with_other_bits() -> str:
    """The running node of autograd, if it uses another formula wherever it finds a dispatch mode; otherwise empty."""
    name = node.name() if (node := torch._C._current_autograd_node()) else ""
    return name if name.startswith(_OTHER_FORMULAS) else ""


def autograd_node_number() -> int:
    """In backward, the running node's number; in forward, the number of the node that was made last."""
    node = torch._C._current_autograd_node()
    return torch.autograd._get_sequence_nr() - 1 if node is None else node._sequence_nr()


def unhooked_step(kind: type[torch.optim.Optimizer]) -> Callable[..., Any]:
    """An optimizer's `step`, without the wrapper that calls its hooks."""
    step: Any = kind.step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    return step


class StepSlot:
    """Where the wrapper that calls an optimizer's hooks finds its class's own `step`. Setting `step` replaces that."""

    def __init__(self, cell: Any) -> None:
        vars(self).update(_cell=cell, step=cell.cell_contents)

    def __setattr__(self, name: str, step: Callable[..., Any]) -> None:
        vars(self)[name] = self._cell.cell_contents = step  # type: ignore[attr-defined]


def step_slot(kind: type[torch.optim.Optimizer]) -> StepSlot | None:
    """None if this class's `step` is no longer PyTorch's own."""
    wrapper: Any = kind.step
    while wrapper is not None and getattr(wrapper, "__code__", None) is not _HOOKS_CODE:
        wrapper = getattr(wrapper, "__wrapped__", None)
    return wrapper and _own_step_slot(wrapper)


_HOOKS_CODE = torch.optim.Optimizer.profile_hook_step(print).__code__


@cache
def _own_step_slot(wrapper: Any) -> StepSlot | None:
    cell = wrapper.__closure__[_HOOKS_CODE.co_freevars.index("func")]
    file = getattr(getattr(cell.cell_contents, "__code__", None), "co_filename", "")
    return StepSlot(cell) if file.startswith(f"{Path(torch.__file__).parent}/") else None


def kernel_switches() -> dict[str, Switch]:
    """Those that only private functions reach without a warning. A switch comes before those that it also sets."""
    native: Any = torch._C
    flags = (
        *("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled"),
        *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "cublas_allow_fp16_accumulation"),
        "deterministic_fill_uninitialized_memory",
    )
    found: dict[str, Switch] = {n: (getattr(native, f"_get_{n}"), getattr(native, f"_set_{n}")) for n in flags}
    found["deterministic"] = (
        lambda: (native._get_deterministic_algorithms(), native._get_deterministic_algorithms_warn_only()),
        lambda both: native._set_deterministic_algorithms(both[0], warn_only=both[1]),
    )
    for kind in ("fp16", "bf16"):
        name = f"cublas_allow_{kind}_reduced_precision_reduction"
        found[name] = getattr(native, f"_get_{name}"), partial(_spread, getattr(native, f"_set_{name}"))
    for kind in ("flash", "mem_efficient", "math", "cudnn"):
        found[f"{kind}_attention"] = (
            getattr(native, f"_get_{kind}_sdp_enabled"),
            getattr(native, f"_set_sdp_use_{kind}"),
        )
    for name, backends in (("blas", native._BlasBackend), ("linalg", native._LinalgBackend)):
        get, put = (getattr(native, f"_{verb}_{name}_preferred_backend") for verb in ("get", "set"))
        found[name] = partial(_member_number, get), partial(_put_member, put, backends)
    found["matmul_precision"] = _matmul_precision, native._set_float32_matmul_precision
    for place in itertools.product(("cuda", "mkldnn"), ("matmul", "conv", "rnn")):
        get, put = native._get_fp32_precision_getter, native._set_fp32_precision_setter
        found["{}_{}_precision".format(*place)] = partial(get, *place), partial(put, *place)
    return found


def _spread(put: Callable[..., None], settings: tuple[Any, ...]) -> None:
    put(*settings)


def _member_number(get: Callable[[], Any]) -> int:
    return int(get())


def _put_member(put: Callable[[Any], None], kind: type, number: int) -> None:
    put(kind(number))


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # the program sets each backend's precision instead, and has left this one alone
        return "highest"


def triton_effects(kernel: Any, arguments: dict[str, Any]) -> tuple[str, set[str]]:
    """A Triton kernel's intermediate code for these arguments, and the names of those that it may write."""
    from torch._higher_order_ops import triton_kernel_wrap

    analysis: Any = triton_kernel_wrap
    code = str(analysis.generate_ttir(kernel, dict(arguments), {})[0])
    if hasattr(analysis, "identify_mutated_tensors"):  # PyTorch 2.11
        return code, set(analysis.identify_mutated_tensors(kernel, arguments, {}))
    return code, {each.name for each in analysis.identify_accessed_tensors(kernel, arguments, {}).read_writes.writes}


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


def free_blas_buffers() -> None:
    """MKL keeps the scratch memory of every large product that it has run, some tens of MiB on Intel's CPUs."""
    with suppress(AttributeError):  # a build without MKL
        ctypes.CDLL(torch._C.__file__).mkl_serv_free_buffers()


@contextmanager
def on_one_thread() -> Iterator[None]:
    """For this thread's kernels alone. `torch.set_num_threads` also sets other threads' counts, and MKL's for good."""
    library, count = ctypes.CDLL(torch._C.__file__), torch.get_num_threads()
    set_for_mkl = getattr(library, "MKL_Set_Num_Threads_Local", lambda _: 0)
    library.omp_set_num_threads(1)
    for_mkl = set_for_mkl(1)
    try:
        yield
    finally:
        set_for_mkl(for_mkl)
        library.omp_set_num_threads(count)
