"""The kernel of a fused run. Importing this registers it, so that it is profiled and called as any other is.

A form is compiled on first use, with a symbol for each size but the model's own widths.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowtide.core.progress import working
from lowtide.fusion.forms import FORMS
from lowtide.fusion.inductor import Compiled, compile_symbolic
from lowtide.fusion.parts import evaluate

_LOG = logging.getLogger("lowtide")
_LARGE = 0.25
"""Only an operand with this share of the largest one's elements has its width fixed."""

Shape = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]
"""An operand's sizes and strides, and what it holds where."""
Term = tuple[int, ...]
"""A size or a stride: a whole number, and the symbols that it is multiplied by."""


class Signature(NamedTuple):
    """What one compiled function serves."""

    form: str
    operands: tuple[tuple[tuple[Term, ...], tuple[Term, ...], torch.dtype, torch.device], ...]
    number_count: int
    sizes: tuple[Term, ...]


COMPILED: dict[Signature, list[Compiled]] = defaultdict(list)


def run_fused(
    form: str,
    operands: Sequence[Tensor],
    _written: Sequence[Tensor],
    numbers: Sequence[float],
    sizes: Sequence[int],
    widths: Sequence[int],
    mean: Tensor | None = None,
    variance: Tensor | None = None,
) -> list[Tensor]:
    operands = operands if mean is None or variance is None else [*operands, mean, variance]
    shapes = tuple([(each.shape, each.stride(), each.dtype, each.device) for each in operands])
    function, symbols = _function_for(form, shapes, len(numbers), tuple(sizes), tuple(widths))
    returned = function(*symbols, *operands, *[_as_tensor(float(number).hex()) for number in numbers])
    orders = FORMS[form].orders
    for flag in returned[len(orders) :]:
        if flag.is_cpu and not flag:
            raise IndexError("Target is out of bounds.")
        torch.ops.aten._assert_async(flag, "Target is out of bounds.")
    return [tensor.permute(order) for tensor, order in zip(returned, orders, strict=False)]


@lru_cache(maxsize=256)
def _as_tensor(number: str) -> Tensor:
    """Its memory is NumPy's. PyTorch's would come from the arena, and block a planned address for good."""
    return torch.from_numpy(np.array(float.fromhex(number)))


@lru_cache(maxsize=4096)
def _function_for(
    form: str, shapes: tuple[Shape, ...], number_count: int, sizes: tuple[int, ...], widths: tuple[int, ...]
) -> tuple[Callable[..., Sequence[Tensor]], list[int]]:
    """A length may be equal to a width by chance, so code with no fixed width is used too, if there is any."""
    choices = [_signature(form, shapes, number_count, sizes, fixed) for fixed in (widths, ())]
    for signature, symbols in choices:
        if known := next((each for each in COMPILED.get(signature, ()) if each.accepts(symbols)), None):
            return known.function, symbols
    signature, symbols = choices[0]
    try:
        with working("compiling fused kernels"):
            COMPILED[signature].append(_compiled(signature, symbols))
    except Exception as error:
        _LOG.info("A run of operators could not be compiled: %.300s", error)
        raise RuntimeError(f"lowtide could not compile a fused run: {error}") from error
    return COMPILED[signature][-1].function, symbols


def _signature(
    form: str, shapes: Sequence[Shape], number_count: int, sizes: Sequence[int], widths: Sequence[int]
) -> tuple[Signature, list[int]]:
    """With the values of its symbols. The compiler finds out by itself which of them must be equal."""
    symbols: list[int] = []

    def symbol(value: int) -> Term:
        symbols.extend([value] * (value > 1))
        return (1, len(symbols) - 1) if value > 1 else (value,)

    operands, most = [], max(math.prod(shape[0]) for shape in shapes)
    for shape, stride, *kind in shapes:
        is_fixed = math.prod(shape) >= _LARGE * most and _has_width(shape, stride, widths)
        own = [(size,) if is_fixed and step == 1 else symbol(size) for size, step in zip(shape, stride, strict=True)]
        steps: list[Term] = [(0,)] * len(shape)
        inner, reach = (1,), 1  # type: Term, int
        for dim in sorted((dim for dim in range(len(shape)) if shape[dim] > 1), key=stride.__getitem__):
            if step := stride[dim]:
                steps[dim] = inner if step == reach else (step,) if is_fixed and len(inner) == 1 else symbol(step)
                inner, reach = (steps[dim][0] * own[dim][0], *steps[dim][1:], *own[dim][1:]), step * shape[dim]
        operands.append((tuple(own), tuple(steps), *kind))
    return Signature(form, tuple(operands), number_count, tuple(map(symbol, sizes))), symbols  # type: ignore[arg-type]


def _has_width(shape: Sequence[int], stride: Sequence[int], widths: Sequence[int]) -> bool:
    """Whether its innermost size is one of the model's, or that of an attention head."""
    inner = next((size for size, step in zip(shape, stride, strict=True) if step == 1 and size > 1), 0)
    is_head = len(shape) == 4 and inner == shape[-1] != shape[-2] and any(width % inner == 0 for width in widths)
    return inner in widths or is_head


def _compiled(signature: Signature, hints: Sequence[int]) -> Compiled:
    count = len(signature.operands)

    def worked_out(terms: Sequence[Term], symbols: Sequence[Any]) -> list[Any]:
        return [math.prod((symbols[at] for at in factors), start=whole) for whole, *factors in terms]

    def tensors_for(symbols: Sequence[Any]) -> list[Tensor]:
        operands = [
            torch.empty_strided(worked_out(shape, symbols), worked_out(stride, symbols), dtype=dtype, device=device)
            for shape, stride, dtype, device in signature.operands
        ]
        return operands + [torch.empty((), dtype=torch.float64, device="cpu") for _ in range(signature.number_count)]

    def function(symbols: Sequence[Any], tensors: Sequence[Tensor]) -> list[Tensor]:
        return evaluate(FORMS[signature.form], tensors[:count], tensors[count:], worked_out(signature.sizes, symbols))

    return compile_symbolic(function, hints, tensors_for)


_LIBRARY = torch.library.Library("lowtide", "FRAGMENT")
_LIBRARY.define(
    "fused(str form, Tensor[] operands, Tensor(a!)[] written, float[] numbers, int[] sizes, int[] widths, "
    "Tensor? mean=None, Tensor? variance=None) -> Tensor[]"
)
_LIBRARY.impl("fused", run_fused, "CompositeExplicitAutograd")
