"""Workspaces that no trace of PyTorch's allocator shows, because a kernel for the CPU takes them from C++ itself.

They were measured as the rise of the process's resident size, and err high.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowtide.ir import kernels
from lowtide.private import OpOverload

_INDEX_BYTES = 8
_PAIR_BYTES = 16
"""An element with its index."""
_BY_ROWS = {"topk": _PAIR_BYTES, "mode": _PAIR_BYTES, "sort": _PAIR_BYTES, "median": 8, "nanmedian": 8}
"""Each thread holds this much for each element of the row that it is at."""
_SORTS_ALL = {"_unique", "_unique2", "isin"}
_TENSOR_BYTES = 256
"""`unique` along a dimension makes a tensor of each slice."""


def hidden_bytes(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    name, named = operator.overloadpacket.__name__, kernels.bound(operator, args, kwargs)
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    if operator.namespace != "aten" or not tensors or not tensors[0].is_cpu or not tensors[0].dim():
        return 0
    shape = tensors[0].shape
    if name in _SORTS_ALL:
        return _PAIR_BYTES * sum(tensor.numel() for tensor in tensors)
    if name in ("unique_dim", "unique_consecutive") and named.get("dim") is not None:
        return _TENSOR_BYTES * shape[named["dim"] % len(shape)]
    if name in _BY_ROWS and "dim" in kernels.argument_names(operator):
        return _BY_ROWS[name] * _elements_at_once(shape, named.get("dim", -1))
    return 0


def quantile_bytes(input: torch.Tensor, q: Any = None, dim: int | None = None, *_: Any, **__: Any) -> int:
    """Takes the arguments of `torch.quantile`, which keeps an index for each element of a row."""
    return _INDEX_BYTES * _elements_at_once(input.shape, dim) if input.is_cpu and input.dim() else 0


def _elements_at_once(shape: Sequence[int], dim: int | None) -> int:
    """Each thread works on one row."""
    count = math.prod(shape)
    return count if dim is None else min(count, shape[dim % len(shape)] * torch.get_num_threads())
