"""Every attribute that lowtide replaces while a step runs, in one table.

These reach a tensor's data, or do work of their own, without dispatching an operator. A replacement acts only in a
thread that is running a step's own code, and is the original for every other caller, except as in `_ELSEWHERE`.
"""

import os
import queue
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial, wraps
from multiprocessing import queues
from multiprocessing.pool import Pool
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler

from lowtide import private
from lowtide.capture import access, assumed_gpu, trees, triton
from lowtide.capture.follower import Follower
from lowtide.capture.optimizers import Updates
from lowtide.capture.rollback import Checkpoint
from lowtide.capture.rooms import Room
from lowtide.capture.segment import Purpose
from lowtide.capture.tracker import has_data, is_plain
from lowtide.core import interrupts
from lowtide.ir import workspaces
from lowtide.ir.optimizers import is_separable
from lowtide.ir.tensors import tensors_in

Real = Callable[..., Any]
Replacements = tuple[tuple[Any, str, Callable[..., Any]], ...]
_TORCH = f"{Path(torch.__file__).parent}/"


class StandIn(Protocol):
    """Does DistributedDataParallel's work. Each replacement is given the original first."""

    def standing_in(self) -> AbstractContextManager[None]: ...
    def before_forward(self, real: Real, ddp: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def after_forward(self, real: Real, ddp: Any, output: Any, /) -> Any: ...
    def backward(self, real: Real, /, *args: Any, **kwargs: Any) -> Any: ...


class Running(Protocol):
    """A call of a step."""

    follower: Follower
    updates: Updates
    checkpoint: Checkpoint
    replicas: StandIn | None
    assumes_gpu: bool


def _with_bytes(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    with step.follower.own_work():
        access.expose(step.follower, _tensors_of(step, args), f"{real.__name__} needs a tensor's memory")
        return real(*args, **kwargs)


def _tensors_of(step: Running, args: Any) -> list[torch.Tensor]:
    """A storage may have no data, and PyTorch then makes no tensor of it."""
    storages = [each for each in args if isinstance(each, torch.UntypedStorage) and each.device.type in ("cpu", "cuda")]
    return [*tensors_in(args), *map(step.follower.tracker.tensor_on, storages)]


def _with_address(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """Whoever has the address may use it for the rest of the call. PyTorch's own Python only compares addresses."""
    caller = sys._getframe(2).f_code
    if caller.co_filename.startswith(_TORCH) and "interface" not in caller.co_name:
        return _with_bytes(step, real, *args, **kwargs)
    return _given_away(step, real, *args, **kwargs)


def _given_away(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    result = _with_bytes(step, real, *args, **kwargs)
    with step.follower.own_work():
        for tensor in filter(is_plain, _tensors_of(step, args)):
            step.follower.paths.visibility.lend(tensor, None)
    return result


def _viewed_elsewhere(real: Real, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """A thread that runs no step takes a view. The steps of other threads must know before it is used."""
    view = real(tensor, *args, **kwargs)
    if not is_following() and is_plain(tensor):
        for step in list(_running):
            step.follower.paths.visibility.lend_from_afar(tensor)
    return view


def _as_array(step: Running, real: Real, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    array = _with_bytes(step, real, tensor, *args, **kwargs)
    with step.follower.own_work():
        if is_plain(tensor) and private.storage_address(array.base) == private.storage_address(tensor):
            step.follower.paths.visibility.lend(tensor, array.base)
    return array


def _as_capsule(step: Running, real: Real, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """The capsule gets a tensor of its own, which then lives exactly as long as the view."""
    with step.follower.own_work():
        access.expose(step.follower, [tensor], f"{real.__name__} needs a tensor's memory")
        if not is_plain(tensor):
            return real(tensor, *args, **kwargs)
        holder = tensor.detach().requires_grad_(tensor.requires_grad)
        step.follower.paths.visibility.lend(tensor, holder)
        return real(holder, *args, **kwargs)


def _is_shared(_: Running | None, real: Real, storage: torch.UntypedStorage, /) -> bool:
    """PyTorch's own ends the process if the storage has no data."""
    return real(storage) if has_data(storage) else storage.device.type == "cuda"


def _handing_over(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """Another thread or process may read or write anything, so all that the step has issued runs first."""
    if step.follower.purpose is Purpose.RUN:
        with step.follower.own_work():
            step.follower.executor.end_segment()
    return interrupts.allowed(real, *args, **kwargs)


def _queued(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """Whoever takes an item finds the tensors in it up to date."""
    if step.follower.purpose is Purpose.RUN:
        with step.follower.own_work():
            access.expose(step.follower, trees.nearest_tensors((args[1:], kwargs)), "a queue needs a tensor's memory")
    return interrupts.allowed(real, *args, **kwargs)


def _changing(step: Running, real: Real, owner: object, /, *args: Any, **kwargs: Any) -> Any:
    """A failed call puts this object back."""
    step.checkpoint.keep(owner)
    return real(owner, *args, **kwargs)


def _optimizer_step(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    return step.updates.step(real, *args, **kwargs)


def _higher_order(step: Running, real: Real, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    step.follower.refuse(f"the higher-order operator {operator.name()} cannot be followed. Write it in plain Python")


def _with_values(step: Running, real: Real, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    with step.follower.own_work():
        return real(*access.read(step.follower, [tensor], "the step reads a tensor's value"), *args, **kwargs)


def _with_lengths(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """These read their integer tensors straight from memory."""
    lengths = [each for each in tensors_in(args[1:], list(kwargs.values())) if not each.is_floating_point()]
    with step.follower.own_work():
        access.expose(step.follower, lengths, f"{real.__name__} reads lengths from a tensor")
    return real(*args, **kwargs)


def _eagerly(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """These read the memory of tensors that they have made themselves."""
    return _in_room(step, real, args, kwargs, 0)


def _quantile(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    return _in_room(step, real, args, kwargs, workspaces.quantile_bytes(*args, **kwargs))


def _in_room(step: Running, real: Real, args: Any, kwargs: dict[str, Any], hidden_bytes: int) -> Any:
    given, cause = tensors_in(args, list(kwargs.values())), f"{real.__name__} needs real tensors"
    with step.follower.own_work():
        access.expose(step.follower, given, cause)
        (room := Room(step.follower, real, given, hidden_bytes, is_own=True)).read([], cause)
    result = room.measuring(partial(_plainly, step, real, *args, **kwargs))
    with step.follower.own_work():
        room.close(result, given)
    return result


def unfollowed(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """Run this as eager does, even inside a step. What the step has issued so far runs first."""
    if (step := current()) is None:
        return real(*args, **kwargs)
    with step.follower.own_work():
        step.follower.executor.end_segment()
    return _plainly(step, real, *args, **kwargs)


def _plainly(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    _thread.step = None
    try:
        with private.without_modes(), private.without_tracker():
            result = interrupts.allowed(real, *args, **kwargs)
    finally:
        _thread.step = step
    with step.follower.own_work():
        step.follower.tracker.vouch(trees.nearest_tensors(result), 0)
    return result


def _uncompiled(step: Running, real: Real, callback: Any, /) -> Any:
    if callback:
        warnings.warn(
            "lowtide runs a function from torch.compile as plain PyTorch inside a planned step, "
            "since a plan must see each operator. It gives eager's bits, not the compiled ones.",
            stacklevel=1,
        )
        private.count_compiled_frame()
    return None


def _triton_launch(
    step: Running, real: Real, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any
) -> Any:
    with step.follower.own_work():
        launch = None if warmup else triton.describe(kernel, args, grid, kwargs)
    if launch is None:
        return (real if warmup else partial(_eagerly, step, real))(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    with private.below_autograd(), private.without_torch_function():
        triton.OPERATOR(*launch.operands)
    return launch.compiled


def _triton_trial(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    with step.follower.own_work():
        access.end_segment(step.follower, "Triton times a kernel to tune it")
    return unfollowed(real, *args, **kwargs)


def _for_replicas(method: str) -> Callable[..., Any]:
    return lambda step, real, /, *args, **kwargs: getattr(step.replicas, method)(real, *args, **kwargs)


def _if_gpu_assumed(assumed: Callable[..., Any]) -> Callable[..., Any]:
    def choose(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
        return assumed(real, *args, **kwargs) if step.assumes_gpu else real(*args, **kwargs)

    return choose


def _recurrent(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    if step.assumes_gpu and torch.backends.cudnn.enabled:
        step.follower.refuse(
            "cuDNN's recurrent layers (LSTM, GRU, RNN) cannot be recorded without a GPU. "
            "Call the layer under torch.backends.cudnn.flags(enabled=False)"
        )
    return real(*args, **kwargs)


_POOL_METHODS = "apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered"
TABLE: Replacements = (
    *((torch.Tensor, name, _with_bytes) for name in ("untyped_storage", "apply_", "map_", "map2_")),
    *((torch.Tensor, name, _with_address) for name in ("data_ptr", "const_data_ptr") if hasattr(torch.Tensor, name)),
    *((torch.UntypedStorage, name, _with_bytes) for name in ("copy_", "fill_", "resize_")),
    (torch.UntypedStorage, "data_ptr", _with_address),
    *((torch.UntypedStorage, name, _given_away) for name in private.SHARING_METHODS),
    (torch.UntypedStorage, "is_shared", _is_shared),
    (torch.Tensor, "tolist", _with_values),
    (*private.TENSOR_TEXT, _with_values),
    # `torch.tensor([a, b])` calls these where no operator is followed.
    *((torch.Tensor, name, _with_values) for name in ("__float__", "__int__", "__index__", "__complex__")),
    (torch.Tensor, "numpy", _as_array),
    (torch.Tensor, "__dlpack__", _as_capsule),
    *((owner, "to_dlpack", _as_capsule) for owner in (torch, torch.utils.dlpack)),
    *((owner, "start", _handing_over) for owner in (threading.Thread, BaseProcess)),
    *((owner, "submit", _handing_over) for owner in (ThreadPoolExecutor, ProcessPoolExecutor)),
    *((Pool, name, _handing_over) for name in _POOL_METHODS),
    *((owner, "put", _queued) for owner in (queue.Queue, queues.Queue, queues.JoinableQueue)),
    (os, "fork", _handing_over),
    (LRScheduler, "__setattr__", _changing),
    *((torch.amp.GradScaler, name, _changing) for name in ("scale", "unscale_", "step", "update")),
    (private.HigherOrderOperator, "__call__", _higher_order),
    (torch, "ctc_loss", _eagerly),
    *((owner, name, _quantile) for owner in (torch, torch.Tensor) for name in ("quantile", "nanquantile")),
    (torch, "tensor_split", _with_lengths),
    (torch.Tensor, "tensor_split", _with_lengths),
    (*private.UNPACK_SEQUENCES, _with_lengths),
    (*private.COMPILER_CALLBACK, _uncompiled),
    (DistributedDataParallel, private.BEFORE_FORWARD, _for_replicas("before_forward")),
    (DistributedDataParallel, private.AFTER_FORWARD, _for_replicas("after_forward")),
    (torch.autograd, private.BACKWARD, _for_replicas("backward")),
)
ASSUMED_GPU_TABLE: Replacements = (
    (functional, "dropout", _if_gpu_assumed(assumed_gpu.dropout)),
    (functional, "scaled_dot_product_attention", _if_gpu_assumed(assumed_gpu.attention)),
    *((owner, name, _recurrent) for owner in private.RNN_OWNERS for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")),
)
"""Applied as well while a graph is recorded for a GPU that is not there."""

_ELSEWHERE: dict[Real, Real] = {
    _as_array: _viewed_elsewhere,
    _as_capsule: _viewed_elsewhere,
    _is_shared: partial(_is_shared, None),
}
"""What stands in for a few of the replacements where no step's own code is running."""

_running: list[Running] = []
_lock, _thread = threading.Lock(), threading.local()
_users: dict[tuple[Any, str], int] = {}
_originals: dict[tuple[Any, str], Any] = {}


def current() -> Running | None:
    """The step whose own code this thread is running."""
    step: Running | None = getattr(_thread, "step", None)
    return None if step is None or step.follower.busy else step


def is_following() -> bool:
    return getattr(_thread, "step", None) is not None


def _leave_step_in_child() -> None:
    _running.clear()
    _thread.step = None


os.register_at_fork(after_in_child=_leave_step_in_child)


@contextmanager
def applied(step: Running, more: Replacements = ()) -> Iterator[None]:
    table, outer = TABLE + more + ASSUMED_GPU_TABLE * step.assumes_gpu, getattr(_thread, "step", None)
    if found := triton.classes():
        table += (found[0], "run", _triton_launch), (found[1], private.TRITON_TRIAL, _triton_trial)
    kinds = {type(optimizer) for optimizer in step.follower.segment.declared.optimizers if is_separable(optimizer)}
    table += tuple((slot, "step", _optimizer_step) for slot in set(map(private.step_slot, kinds)))
    with _lock:
        for owner, name, replacement in table:
            if not _users.get((owner, name)):
                _originals[owner, name] = vars(owner).get(name)
                setattr(owner, name, _patched(getattr(owner, name), replacement))
            _users[owner, name] = _users.get((owner, name), 0) + 1
    _thread.step = step
    _running.append(step)
    try:
        yield
    finally:
        _running.remove(step)
        _thread.step = outer
        with _lock:
            for owner, name, _ in table:
                _users[owner, name] -= 1
                if not _users[owner, name]:
                    original = _originals.pop((owner, name))
                    delattr(owner, name) if original is None else setattr(owner, name, original)


@cache
def _patched(real: Real, replacement: Callable[..., Any]) -> Real:
    otherwise = partial(_ELSEWHERE[replacement], real) if replacement in _ELSEWHERE else real

    @wraps(real)
    def patched(*args: Any, **kwargs: Any) -> Any:
        step = current()
        return otherwise(*args, **kwargs) if step is None else replacement(step, real, *args, **kwargs)

    return patched
