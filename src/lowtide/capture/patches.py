"""Every attribute that lowtide replaces while a step runs, in one table.

These reach a tensor's data, or do work of their own, without dispatching an operator. A replacement acts only in a
thread that is running a step's own code, and is the original for every other caller.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache, wraps
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

import torch
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from lowtide import private
from lowtide.capture import access, assumed_gpu, triton
from lowtide.capture.follower import Follower
from lowtide.ir.tensors import bytes_of, tensors_in

Real = Callable[..., Any]


class StandIn(Protocol):
    """Does DistributedDataParallel's work. Each replacement is given the original first."""

    def standing_in(self) -> AbstractContextManager[None]: ...
    def before_forward(self, real: Real, ddp: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def after_forward(self, real: Real, ddp: Any, output: Any, /) -> Any: ...
    def backward(self, real: Real, /, *args: Any, **kwargs: Any) -> Any: ...


class Running(Protocol):
    """A call of a step."""

    follower: Follower
    replicas: StandIn | None
    assumes_gpu: bool


def _with_bytes(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    with step.follower.own_work():
        access.expose(step.follower, tensors_in(args), f"{real.__name__} needs a tensor's memory")
        return real(*args, **kwargs)


def _shared(step: Running, real: Real, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """What these return goes on seeing the tensor's memory, and can write to it."""
    result = _with_bytes(step, real, tensor, *args, **kwargs)
    with step.follower.own_work():
        access.share(step.follower, tensor, result)
    return result


def _handing_over(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """Work for another thread or process, such as saving a checkpoint, must find the weights up to date."""
    with step.follower.own_work():
        access.apply_updates(step.follower)
    return real(*args, **kwargs)


def _higher_order(step: Running, real: Real, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    step.follower.refuse(f"the higher-order operator {operator.name()} cannot be followed. Write it in plain Python")


def _with_values(step: Running, real: Real, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    with step.follower.own_work():
        return real(*access.read(step.follower, [tensor], "the step reads a tensor's value"), *args, **kwargs)


def _with_storages(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    with step.follower.own_work():
        tensors = [bytes_of(each) for each in args if isinstance(each, torch.UntypedStorage)]
        access.expose(step.follower, tensors, f"a storage's {real.__name__} needs its memory")
        return real(*args, **kwargs)


def _with_lengths(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """These read their integer tensors straight from memory."""
    lengths = [each for each in tensors_in(args[1:], list(kwargs.values())) if not each.is_floating_point()]
    with step.follower.own_work():
        access.expose(step.follower, lengths, f"{real.__name__} reads lengths from a tensor")
    return real(*args, **kwargs)


def _eagerly(step: Running, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """These read the memory of tensors that they have made themselves."""
    with step.follower.own_work():
        access.expose(step.follower, tensors_in(args, list(kwargs.values())), f"{real.__name__} needs real tensors")
    with private.without_modes(), private.without_tracker():
        return real(*args, **kwargs)


def unfollowed(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """Run this as eager does, even inside a step. What the step has issued so far runs first."""
    if (step := current()) is None:
        return real(*args, **kwargs)
    with step.follower.own_work():
        step.follower.executor.end_segment()
    _thread.step = None
    try:
        with private.without_modes(), private.without_tracker():
            return real(*args, **kwargs)
    finally:
        _thread.step = step


def _uncompiled(step: Running, real: Real, callback: Any, /) -> Any:
    if callback:
        warnings.warn(
            "lowtide runs a function from torch.compile as plain PyTorch inside a planned step, "
            "since a plan must see each operator. It gives eager's bits, not the compiled ones.",
            stacklevel=1,
        )
    return None


def _triton_launch(
    step: Running, real: Real, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any
) -> Any:
    with step.follower.own_work():
        launch = None if warmup else triton.describe(kernel, args, grid, kwargs)
    if launch is None:
        return real(kernel, *args, grid=grid, warmup=warmup, **kwargs)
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


_POINTERS = ("data_ptr", "const_data_ptr", "untyped_storage", "apply_", "map_", "map2_")
TABLE: tuple[tuple[Any, str, Callable[..., Any]], ...] = (
    *((torch.Tensor, name, _with_bytes) for name in _POINTERS if hasattr(torch.Tensor, name)),
    (torch.Tensor, "tolist", _with_values),
    (*private.TENSOR_TEXT, _with_values),
    # `torch.tensor([a, b])` calls these where no operator is followed.
    *((torch.Tensor, name, _with_values) for name in ("__float__", "__int__", "__index__", "__complex__")),
    *((torch.Tensor, name, _shared) for name in ("numpy", "__dlpack__")),
    *((owner, "to_dlpack", _shared) for owner in (torch, torch.utils.dlpack)),
    (threading.Thread, "start", _handing_over),
    (ThreadPoolExecutor, "submit", _handing_over),
    (BaseProcess, "start", _handing_over),
    (private.HigherOrderOperator, "__call__", _higher_order),
    *((torch.UntypedStorage, name, _with_storages) for name in ("copy_", "fill_", "resize_", "data_ptr")),
    (torch, "ctc_loss", _eagerly),
    *((owner, name, _eagerly) for owner in (torch, torch.Tensor) for name in ("quantile", "nanquantile")),
    (torch, "tensor_split", _with_lengths),
    (torch.Tensor, "tensor_split", _with_lengths),
    (*private.UNPACK_SEQUENCES, _with_lengths),
    (*private.COMPILER_CALLBACK, _uncompiled),
    (DistributedDataParallel, private.BEFORE_FORWARD, _for_replicas("before_forward")),
    (DistributedDataParallel, private.AFTER_FORWARD, _for_replicas("after_forward")),
    (torch.autograd, private.BACKWARD, _for_replicas("backward")),
)
ASSUMED_GPU_TABLE: tuple[tuple[Any, str, Callable[..., Any]], ...] = (
    (functional, "dropout", _if_gpu_assumed(assumed_gpu.dropout)),
    (functional, "scaled_dot_product_attention", _if_gpu_assumed(assumed_gpu.attention)),
    *((owner, name, _recurrent) for owner in private.RNN_OWNERS for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")),
)
"""Applied as well while a graph is recorded for a GPU that is not there."""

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
    _thread.step = None


os.register_at_fork(after_in_child=_leave_step_in_child)


@contextmanager
def applied(step: Running) -> Iterator[None]:
    table, outer = TABLE + ASSUMED_GPU_TABLE * step.assumes_gpu, getattr(_thread, "step", None)
    if found := triton.classes():
        table += (found[0], "run", _triton_launch), (found[1], private.TRITON_TRIAL, _triton_trial)
    with _lock:
        for owner, name, replacement in table:
            if not _users.get((owner, name)):
                _originals[owner, name] = vars(owner).get(name)
                setattr(owner, name, _patched(getattr(owner, name), replacement))
            _users[owner, name] = _users.get((owner, name), 0) + 1
    _thread.step = step
    try:
        yield
    finally:
        _thread.step = outer
        with _lock:
            for owner, name, _ in table:
                _users[owner, name] -= 1
                if not _users[owner, name]:
                    original = _originals.pop((owner, name))
                    delattr(owner, name) if original is None else setattr(owner, name, original)


@cache
def _patched(real: Real, replacement: Callable[..., Any]) -> Real:
    @wraps(real)
    def patched(*args: Any, **kwargs: Any) -> Any:
        step = current()
        return real(*args, **kwargs) if step is None else replacement(step, real, *args, **kwargs)

    return patched
