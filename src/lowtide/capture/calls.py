"""An operator's call as plain JSON, and back: the content of `Operator.call`.

A tensor is a view of a value: its layout within that value's storage. A stored graph can therefore be profiled
with no model at hand.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from lowtide.capture.private import OpOverload, negated_view
from lowtide.core.errors import InputError

Json = Any


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    conj: bool = False
    neg: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        place = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(*place, tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg())

    @property
    def span_bytes(self) -> int:
        """From its first element to the end of its last."""
        if 0 in self.shape:
            return 0
        return (1 + sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))) * self.dtype.itemsize

    def view(self, storage: torch.UntypedStorage, start_bytes: int = 0) -> torch.Tensor:
        offset = self.offset + start_bytes // self.dtype.itemsize
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, offset, self.shape, self.stride)
        tensor = tensor.conj() if self.conj else tensor
        return negated_view(tensor) if self.neg else tensor


class View(NamedTuple):
    value: int
    layout: Layout


class GeneratorNumber(NamedTuple):
    number: int


def encode(item: Any) -> Json:
    if isinstance(item, View):
        shape, stride, offset, dtype, device, conj, neg = item.layout
        flags = {name: True for name, on in (("conj", conj), ("neg", neg)) if on}
        return {"value": item.value, "view": [list(shape), list(stride), offset, _name(dtype), str(device)], **flags}
    if isinstance(item, GeneratorNumber):
        return {"generator": item.number}
    if isinstance(item, list | tuple):
        return [encode(part) for part in item]
    if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": _name(item)}
    if isinstance(item, torch.device):
        return {"device": str(item)}
    if isinstance(item, complex):
        return {"complex": repr(item)}
    if isinstance(item, float) and not math.isfinite(item):
        return {"float": repr(item)}
    if item is None or isinstance(item, bool | int | float | str):
        return item
    raise TypeError(f"an argument of type {type(item).__name__}")


def decode(data: Json, resolve: Callable[[View | GeneratorNumber], Any] = lambda found: found) -> Any:
    if isinstance(data, list):
        return [decode(part, resolve) for part in data]
    if not isinstance(data, dict):
        return data
    if "view" in data:
        shape, stride, offset, dtype, device = data["view"]
        place = tuple(shape), tuple(stride), offset
        layout = Layout(*place, getattr(torch, dtype), torch.device(device), "conj" in data, "neg" in data)
        return resolve(View(data["value"], layout))
    ((kind, content),) = data.items()
    if kind == "generator":
        return resolve(GeneratorNumber(content))
    if kind == "torch":
        return getattr(torch, content)
    return {"device": torch.device, "complex": complex, "float": float}[kind](content)


def arguments(call: Json, resolve: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
    return decode(call["args"], resolve), {name: decode(item, resolve) for name, item in call["kwargs"].items()}


def views(data: Json) -> Iterator[View]:
    """Every tensor in a part of a call."""
    if isinstance(data, dict) and "view" in data:
        yield decode(data)
    elif isinstance(data, list | dict):
        for part in data.values() if isinstance(data, dict) else data:
            yield from views(part)


def kernel_key(target: str, call: Json) -> str:
    """Equal for calls that cost the same: the same kernel, layouts and aliasing, whatever the data and coefficients."""
    numbers: dict[int, int] = {}

    def plain(data: Json) -> Json:
        if isinstance(data, dict) and "view" in data:
            shape, stride, _, *kind = data["view"]
            return [numbers.setdefault(data["value"], len(numbers)), shape, stride, kind, len(data)]
        if isinstance(data, dict):
            return {name: plain(part) for name, part in data.items()}
        if isinstance(data, list):
            return [plain(part) for part in data]
        return "float" if isinstance(data, float) and data and "pow" not in target else data

    key = json.dumps([target, plain(call["args"]), plain(call["kwargs"]), call.get("grad"), call.get("optimizer")])
    return re.sub(r"cuda:\d+", "cuda", key)  # each rank has its own GPU


@cache
def find_operator(target: str) -> OpOverload:
    try:
        namespace, name, overload = target.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), name), overload)
    except (AttributeError, ValueError):
        raise InputError(f"operator {target!r} is not known to this PyTorch; capture the graph again") from None


def start_bytes_of(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def flat_results(result: Any) -> list[Any]:
    """What an operator returned, as one list."""
    if not isinstance(result, list | tuple):
        return [result]
    return [item for part in result for item in flat_results(part)]


def _name(item: object) -> str:
    return str(item).removeprefix("torch.")
