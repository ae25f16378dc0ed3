"""Which kernels can be part of a fused run: pointwise ones, those that reduce along rows, and batch norms."""

from functools import cache

import torch

from lowtide.core.graph import Operator
from lowtide.fusion.edges import long_dimensions
from lowtide.ir import batch_norm, kernels
from lowtide.ir.calls import KernelCall, Layout, Number, View, leaves, views
from lowtide.ir.tensors import find_operator, real

COPIES = "aten._to_copy.default", "aten.clone.default"
_ARITHMETIC = {f"aten.{name}.{kind}" for name in ("add", "sub", "rsub", "mul", "div") for kind in ("Tensor", "Scalar")}
_ALONG_DIM = {
    *(f"aten.{name}.default" for name in ("_softmax", "_log_softmax", "_safe_softmax", "amax", "amin", "logsumexp")),
    *("aten._softmax_backward_data.default", "aten._log_softmax_backward_data.default"),
    *("aten.sum.dim_IntList", "aten.mean.dim", "aten.var.correction", "aten.linalg_vector_norm.default"),
}
_NORMS = {f"aten.{name}{end}.default" for name in ("native_layer_norm", "_fused_rms_norm") for end in ("", "_backward")}
_OTHERS = {*_NORMS, *COPIES, "aten.cat.default", "aten.native_dropout_backward.default", "aten.copy_.default"}
_DTYPES = {"float64", "float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool"}


def can_fuse(operator: Operator) -> bool:
    call, target = operator.call, operator.target
    if not isinstance(call, KernelCall) or operator.once or operator.random or not target.startswith("aten."):
        return False
    layouts = [view.layout for view in views(call)]
    if len({each.device for each in layouts}) != 1 or not all(map(_is_plain, layouts)):
        return False
    if not any(each.is_floating for each in layouts):  # an integer division by zero would end the process
        return False
    if not operator.results or not all(is_new(view.layout) for view in call.results if view):
        return False
    return not (call.varies and fixed_numbers(operator)) and _is_small_kernel(target, call)


def _is_plain(layout: Layout) -> bool:
    return layout.dtype in _DTYPES and not (layout.conj or layout.neg or 0 in layout.shape)


def is_new(layout: Layout) -> bool:
    """Whether a new tensor could have it."""
    return layout.addressing() == layout.dense_as(layout.shape).addressing()


def _is_small_kernel(target: str, call: KernelCall) -> bool:
    kernel = find_operator(target)
    named = kernels.bound(kernel, call.args, dict(call.kwargs))
    if target in _ALONG_DIM:
        layout, dim = call.args[0].layout, named.get("dim")
        dims = {each % max(1, len(layout.shape)) for each in leaves(dim, int)}
        long = long_dimensions(layout)
        return bool(dims) and len(long) > len(dims) and set(long[-len(dims) :]) == dims
    if target in ("aten.nll_loss_forward.default", "aten.nll_loss_backward.default"):
        return named["weight"] is None and len(named["self"].layout.shape) == 2
    if target in (batch_norm.TARGET, "aten.native_batch_norm_backward.default"):
        return bool(named.get("training") or named.get("train"))
    if target == "aten.slice_backward.default":
        return bool(real(named["step"], id) == 1)
    return target in _OTHERS or (kernels.is_pointwise(kernel) and out_of_place(target) is not None)


@cache
def out_of_place(target: str) -> str | None:
    """The kernel that returns what this one may write."""
    _, name, overload = target.split(".")
    if not kernels.written_names(find_operator(target)):
        return target
    name = name.removesuffix("_")
    found = getattr(getattr(torch.ops.aten, name, None), overload, None)
    return f"aten.{name}.{overload}" if found and not kernels.written_names(found) else None


def open_number(operator: Operator) -> Number | None:
    """The coefficient of plain arithmetic. Each call gives it to the compiled code, so it may change."""
    call = operator.call
    assert isinstance(call, KernelCall)
    if out_of_place(operator.target) not in _ARITHMETIC or call.kwargs or len(call.args) != 2:
        return None
    tensor, number = call.args
    fits = isinstance(tensor, View) and tensor.layout.is_floating and isinstance(number, Number)
    return number if fits and not isinstance(number.value, complex) else None


def fixed_numbers(operator: Operator) -> list[Number]:
    """Those that are compiled in, such as a power."""
    return [] if open_number(operator) else list(leaves(operator.call, Number))
