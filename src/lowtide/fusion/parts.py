"""The functions that a form calls. They run only while the compiler traces it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowtide.fusion.edges import Edge
from lowtide.fusion.forms import Form
from lowtide.fusion.pieces import Pieces, cat, joined, padded, piece_by_piece
from lowtide.ir.calls import Constant
from lowtide.ir.dimensions import NO_REDUCTION
from lowtide.ir.kernels import is_pointwise
from lowtide.ir.tensors import find_operator, flat, real

_MEAN = 1


def evaluate(form: Form, x: Sequence[Tensor], numbers: Sequence[Tensor], sizes: Sequence[Any]) -> list[Tensor]:
    """Its results, and then a flag for each loss: whether all of its targets are classes."""
    flags: list[Tensor] = []

    def loss(scores: Tensor, targets: Tensor, _: None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
        """A compiled index that is out of bounds would end the process, so the caller checks them."""
        classes, counted = targets.long().clamp(0, scores.shape[1] - 1), targets != ignored
        flags.append(((classes == targets) | ~counted).all())
        losses = torch.where(counted, -_wide(scores.gather(1, classes[:, None])[:, 0]), 0)
        if reduction == NO_REDUCTION:
            return losses, losses.new_zeros(())
        return losses.sum() / (counted.sum() if reduction == _MEAN else 1), counted.sum()

    def kernel(target: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        own = {"aten.nll_loss_forward.default": loss, "aten.nll_loss_backward.default": _loss_backward}
        function: Any = cat if target == "aten.cat.default" else own.get(target) or find_operator(target)
        function = partial(function, **{name: joined(item) for name, item in kwargs.items()})
        return piece_by_piece(function, *args) if is_pointwise(find_operator(target)) else function(*joined(args))

    names: dict[str, Any] = {
        part.__name__: part for part in (Edge, kernel, batch_norm, typed, arithmetic, padded, viewed, packed, joined)
    }
    names |= {"constant": lambda *parts: real(Constant(*parts), id), "x": x, "numbers": numbers, "sizes": sizes}
    exec(form.source, names)
    return names["results"] + flags


def _loss_backward(
    gradient: Tensor, scores: Tensor, targets: Tensor, _: None, reduction: int, ignored: int, count: Tensor
) -> Tensor:
    share = _wide(gradient) / count if reduction == _MEAN else gradient
    chosen = (torch.arange(scores.shape[1], device=scores.device) == targets[:, None]) & (targets != ignored)[:, None]
    return torch.where(chosen, -share.reshape(-1, 1), 0)


def batch_norm(x: Any, weight: Any, bias: Any, momentum: float, eps: float, running: Sequence[Tensor]) -> list[Tensor]:
    """In training."""
    x, weight, bias = joined([x, weight, bias])
    variance, mean = torch.var_mean(wide := _wide(x), [0, *range(2, x.dim())], correction=0)
    count, invstd, by_channel = x.numel() // x.shape[1], (variance + eps).rsqrt(), [-1, *[1] * (x.dim() - 2)]
    for old, new in zip(running, (mean, variance * count / (count - 1)), strict=False):
        old.copy_((1 - momentum) * _wide(old) + momentum * new)
    scaled = (wide - mean.view(by_channel)) * (invstd if weight is None else invstd * weight).view(by_channel)
    return [scaled if bias is None else scaled + bias.view(by_channel), mean, invstd]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def typed(returned: Any, dtypes: Sequence[str | None]) -> list[Any]:
    pairs = zip(flat(returned), dtypes, strict=True)
    return [dtype and piece_by_piece(Tensor.to, item, getattr(torch, dtype)) for item, dtype in pairs]


def arithmetic(target: str, item: Tensor | Pieces, number: Tensor) -> Any:
    """As in eager, the number is not rounded to 16 bits."""
    kernel = find_operator(target.replace("Scalar", "Tensor"))
    return piece_by_piece(lambda tensor: kernel(wide := _wide(tensor), number.to(wide.dtype)), item)


def viewed(item: Tensor | Pieces, edge: Edge, sizes: Sequence[Any]) -> Tensor | Pieces:
    if isinstance(item, Pieces) and edge.only_permutes and all(length > 1 for length in item.lengths):
        dim = edge.places[edge.order.index(item.dim % item.tensors[0].dim())]
        return Pieces([_viewed(tensor, edge, sizes) for tensor in item.tensors], dim - edge.rank)
    return _viewed(joined(item), edge, sizes)


def _viewed(tensor: Tensor, edge: Edge, sizes: Sequence[Any]) -> Tensor:
    told = dict(zip(edge.told, sizes, strict=True))
    short = [dim for dim in range(tensor.dim()) if dim not in edge.order]
    tensor = tensor.permute([*short, *edge.order])[(0,) * len(short)]
    for dim, (before, after) in enumerate(edge.margins):
        tensor = tensor.narrow(dim, before, tensor.shape[dim] - before - after) if before or after else tensor
    at = 0
    for old, new in edge.groups:
        tensor = tensor.flatten(at, at + old - 1)
        if new > 1:
            tensor = tensor.unflatten(at, [-1, *(told[dim] for dim in edge.places[at + 1 : at + new])])
        at += new
    order = [*(dim for dim in range(edge.rank) if dim not in edge.places), *edge.places]
    tensor = tensor[(None,) * (edge.rank - len(edge.places))].permute([order.index(dim) for dim in range(edge.rank)])
    return tensor.expand([-1 if dim in edge.places else told.get(dim, 1) for dim in range(edge.rank)])


def packed(item: Tensor | Pieces, order: list[int]) -> Tensor:
    """With its dimensions in this order, in a storage of its own."""
    if isinstance(item, Pieces):
        item = joined(Pieces([tensor.permute(order) for tensor in item.tensors], order.index(item.dim % len(order))))
        order = sorted(order)
    return joined(item).permute(order).clone(memory_format=torch.contiguous_format)
