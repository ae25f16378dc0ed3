"""Puts off joining tensors, so that pointwise work is done on each piece and only a run's result is joined.

A rotary embedding joins two halves and then multiplies. Compiled as it stands, that needs a temporary or masked loads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Pieces:
    tensors: Sequence[Tensor]
    dim: int
    """Counted from the end, as broadcasting counts."""

    @property
    def lengths(self) -> list[int]:
        return [tensor.shape[self.dim] for tensor in self.tensors]


def joined(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(joined, item))
    return torch.cat(list(item.tensors), item.dim) if isinstance(item, Pieces) else item


def cat(tensors: list[Any], dim: int = 0) -> Pieces:
    tensors = joined(tensors)
    return Pieces(tensors, dim % tensors[0].dim() - tensors[0].dim())


def padded(tensor: Any, dim: int, before: int, after: int) -> Pieces:
    tensor = joined(tensor)
    zeros = [tensor.new_zeros([*tensor.shape[:dim], n, *tensor.shape[dim:][1:]]) for n in (before, after)]
    return cat(zeros[:1] * bool(before) + [tensor] + zeros[1:] * bool(after), dim)


def piece_by_piece(pointwise: Callable[..., Tensor], *args: Any) -> Any:
    """Operands that are cut in other places than the first are joined."""
    if (first := next((arg for arg in args if isinstance(arg, Pieces)), None)) is None:
        return pointwise(*args)

    def cut(arg: Any) -> Sequence[Any]:
        assert first
        if isinstance(arg, Pieces) and (arg.dim, arg.lengths) == (first.dim, first.lengths):
            return arg.tensors
        arg = joined(arg)
        if not isinstance(arg, Tensor) or arg.dim() < -first.dim or arg.shape[first.dim] == 1:
            return [arg] * len(first.tensors)
        return arg.split(first.lengths, first.dim)

    return Pieces([pointwise(*own) for own in zip(*map(cut, args), strict=True)], first.dim)
