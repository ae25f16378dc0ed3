"""Between the plain data of a call and PyTorch's own objects."""

import ctypes
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import torch

from lowtide import private
from lowtide.core.errors import InputError
from lowtide.ir.calls import SHARED_COUNT, Constant, Extent, KernelCall, Layout, Number, View

GENERATOR = Constant("generator", 0)
"""Stands for any generator. Which one a kernel draws from, and in what state, is known only at each call."""
_LISTS = list, tuple


@cache
def name_of(item: object) -> str:
    return str(item).removeprefix("torch.")


def layout_of(tensor: torch.Tensor, origin_bytes: int = 0) -> Layout:
    place = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()) - origin_bytes // tensor.element_size()
    return _shared_layout(*place, tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg())


@lru_cache(SHARED_COUNT)
def _shared_layout(
    shape: tuple[int, ...], stride: tuple[int, ...], offset: int, dtype: object, device: object, conj: bool, neg: bool
) -> Layout:
    return Layout(shape, stride, offset, name_of(dtype), name_of(device), conj, neg)


def start_bytes_of(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def tensor_in(storage: torch.UntypedStorage, layout: Layout, origin_bytes: int = 0) -> torch.Tensor:
    offset = layout.offset + origin_bytes // layout.item_bytes
    tensor = torch.empty(0, dtype=getattr(torch, layout.dtype), device=storage.device)
    return with_flags(tensor.set_(storage, offset, layout.shape, layout.stride), layout)


def with_flags(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    tensor = tensor.conj() if layout.conj else tensor
    return private.negated_view(tensor) if layout.neg else tensor


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def span_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its bytes, from the first element to the last."""
    start = start_bytes_of(tensor)
    return bytes_of(private.storage_of(tensor))[start : start + layout_of(tensor).span_bytes]


def checksum(span: torch.Tensor) -> int:
    """Of a tensor of bytes. Through ctypes, since a NumPy view would leave its storage unresizable."""
    host = span.cpu()
    return zlib.crc32((ctypes.c_char * len(host)).from_address(host.data_ptr())) if len(host) else 0


def view_of(base: torch.Tensor, layout: Layout, origin_bytes: int = 0) -> torch.Tensor:
    return tensor_in(private.storage_of(base), layout, origin_bytes)


def conformed(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A result that nobody has seen the like of, in the layout that the step has been told."""
    if tensor is None:
        return tensor
    found, size_bytes = layout_of(tensor), layout.start_bytes + layout.span_bytes
    if found.addressing() == layout.addressing() and private.storage_of(tensor).nbytes() <= size_bytes:
        return tensor
    if (found.shape, found.dtype) != (layout.shape, layout.dtype):
        raise RuntimeError(f"lowtide: a kernel returned {found}, where PyTorch had said it would return {layout}")
    return tensor_in(torch.UntypedStorage(size_bytes, device=tensor.device), layout).copy_(tensor)


def constant_of(item: object) -> Any:
    """The plain form of an argument that is no tensor or list; `TypeError` if it has none."""
    if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
        return Constant("torch", name_of(item))
    if isinstance(item, torch.device):
        return Constant("device", str(item))
    if isinstance(item, torch.Generator):
        return GENERATOR
    if item is None or isinstance(item, bool | int | float | complex | str):
        return item
    raise TypeError(f"an argument of type {type(item).__name__}")


def real(item: Any, tensor: Callable[[View], Any], generator: torch.Generator | None = None) -> Any:
    """A part of a call as a kernel takes it."""
    if isinstance(item, View):
        return tensor(item)
    if isinstance(item, tuple):
        return [real(part, tensor, generator) for part in item]
    if isinstance(item, Constant):
        if item.kind == "generator":
            return generator
        return torch.device(item.name) if item.kind == "device" else getattr(torch, str(item.name))
    if isinstance(item, Extent):
        return real(item.value, tensor)
    return item.value if isinstance(item, Number) else item


def arguments(
    call: KernelCall, tensor: Callable[[View], Any], generator: torch.Generator | None = None
) -> tuple[list[Any], dict[str, Any]]:
    return real(call.args, tensor, generator), {name: real(item, tensor, generator) for name, item in call.kwargs}


def find_operator(target: str) -> private.OpOverload:
    """Another library's is looked up afresh, since a notebook may define it again."""
    return _own_operator(target) if target.startswith("aten.") else _operator(target)


def _operator(target: str) -> private.OpOverload:
    try:
        namespace, name, overload = target.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), name), overload)
    except (AttributeError, ValueError):
        raise InputError(f"operator {target!r} is not known to this PyTorch; capture the graph again") from None


_own_operator = cache(_operator)


def is_registered(target: str) -> bool:
    with suppress(InputError):
        return bool(find_operator(target))
    return False


def flat(item: Any) -> list[Any]:
    """Nested lists and tuples, such as what an operator returned, as one list."""
    if not isinstance(item, _LISTS):
        return [item]
    found = []
    for part in item:
        if isinstance(part, _LISTS):
            found += flat(part)
        else:
            found.append(part)
    return found


def with_tensors(item: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    """An operator's argument with each tensor converted."""
    if isinstance(item, _LISTS):
        return [with_tensors(part, convert) for part in item]
    return convert(item) if isinstance(item, private.TensorBase) else item  # type: ignore[arg-type]


def tensors_in(*items: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flat(items) if isinstance(leaf, private.TensorBase)]  # type: ignore[misc]
