"""What PyTorch's schemas do not say about its kernels. Each rewrite here keeps eager's bits."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from lowtide.capture.private import OpOverload, schema

aten = torch.ops.aten
Call = tuple[OpOverload, tuple[Any, ...], dict[str, Any]]

RUNNING_STATISTICS = (3, 4)
"""Positions of the running mean and variance among a batch norm's arguments, forward and backward."""
_BATCH_NORMS = {aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default}
_FUSED_ATTENTION = {
    "aten._transformer_encoder_layer_fwd.default": (3, 5, 14, 16),
    "aten._native_multi_head_attention.default": (5, 7),
}
"""The positions of each one's weight matrices."""
_GRAD_MODE_READERS = {aten.mkldnn_rnn_layer.default}
_EMPTY = {aten.empty_like.default, aten.new_empty.default, aten.new_empty_strided.default}
_FILLED = {aten.zeros_like.default: 0, aten.new_zeros.default: 0, aten.ones_like.default: 1, aten.new_ones.default: 1}

# Kernels that read each element before they write it, and the overload that writes into a given tensor.
_WRITERS = {
    **{f"{name}.Tensor": f"{name}.out" for name in ("add", "sub", "mul", "div")},
    **{
        f"{name}.default": f"{name}.out"
        for name in (
            *("neg", "exp", "log", "sqrt", "rsqrt", "reciprocal", "sin", "cos", "erf", "tanh", "sigmoid", "clamp"),
            *("gelu", "silu", "mish", "elu", "leaky_relu", "hardsigmoid", "hardtanh", "softplus"),
            *("_softmax", "_log_softmax", "_log_softmax_backward_data"),
        )
    },
    **{
        f"{name}_backward.default": f"{name}_backward.grad_input"
        for name in ("threshold", "gelu", "silu", "tanh", "sigmoid", "hardtanh", "leaky_relu", "hardsigmoid", "elu")
    },
    "_softmax_backward_data.default": "_softmax_backward_data.out",
    "pow.Tensor_Scalar": "pow.Tensor_Scalar_out",
    "relu.default": "relu_.default",
    "hardswish.default": "hardswish_.default",
    "mul.Scalar": "mul_.Scalar",
    "div.Scalar": "div_.Scalar",
    "add.Scalar": "add_.Scalar",
    "masked_fill.Scalar": "masked_fill_.Scalar",
}
WRITERS = {f"aten.{target}": f"aten.{writer}" for target, writer in _WRITERS.items()}


def overwritable(operator: OpOverload, args: Sequence[Any], device: torch.device) -> Sequence[int]:
    """The positions of the arguments that the result may be written over, given equal layouts."""
    target = str(operator)
    if target not in WRITERS:
        return ()
    if "softmax" in target:
        dim = args[2 if "backward" in target else 1]
        rowwise = args[0].dim() > 0 and dim % args[0].dim() == args[0].dim() - 1 and args[0].is_contiguous()
        return (0,) if rowwise and device.type == "cpu" else ()
    binary = target.endswith(".Tensor") or "backward" in target
    return range(len(args)) if binary else (0,)


def bound(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The given arguments by name."""
    return dict(zip((argument.name for argument in schema(operator).arguments), args, strict=False)) | kwargs


@cache
def written_names(operator: OpOverload) -> tuple[str, ...]:
    return tuple(arg.name for arg in schema(operator).arguments if arg.alias_info and arg.alias_info.is_write)


def silently_written(operator: OpOverload, args: Sequence[Any]) -> list[torch.Tensor]:
    """Running statistics, which a training batch norm updates though its schema is silent. No result reads them."""
    training = operator in _BATCH_NORMS and args[5]
    return [args[at] for at in RUNNING_STATISTICS if training and args[at] is not None]


def is_random(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    return "attention" not in str(operator) or bool(bound(operator, args, kwargs).get("dropout_p"))


def draws_wide_mask(operator: OpOverload, args: Sequence[Any]) -> bool:
    """Whether this is the CPU dropout's draw of zeros and ones into a whole floating-point storage."""
    if operator is not aten.bernoulli_.float or not args[0].is_floating_point() or args[0].device.type != "cpu":
        return False
    return args[0].untyped_storage().nbytes() == args[0].numel() * args[0].element_size()


def run_fake(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The operator on fake tensors, with the faults of some fake kernels put right."""
    if operator is aten._transformer_encoder_layer_fwd.default:  # PyTorch 2.11 has none
        return args[0].new_empty(args[0].shape)
    if operator is aten.native_layer_norm_backward.default:  # the real one's results are always contiguous
        return tuple(each if each is None else each.contiguous() for each in operator(*args, **kwargs))
    # The one for grouped products, which mixtures of experts use, takes only the types that a GPU does.
    if str(operator) != "aten._grouped_mm.default" or args[0].dtype is torch.bfloat16:
        return operator(*args, **kwargs)
    left, right = args[:2]
    rows, columns = left.shape[-2], right.shape[-1]
    groups = () if left.dim() != right.dim() else left.shape[:1] if left.dim() == 3 else args[2].shape
    return left.new_empty((*groups, rows, columns))


def reads_grad_mode(operator: OpOverload) -> bool:
    return operator in _GRAD_MODE_READERS


def split(operator: OpOverload, args: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Arguments for calls that together give the same results, and leave a plan more freedom."""
    if operator is aten.convolution_backward.default and args[-1][0] and any(args[-1][1:]):
        return [(*args[:-1], [True, False, False]), (*args[:-1], [False, *args[-1][1:]])]
    if (
        operator is aten.native_batch_norm_backward.default and args[7]
    ) or operator is aten.cudnn_batch_norm_backward.default:
        return [(*args[:3], None, None, *args[5:])]
    return [args]


def blocking(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A copy from a GPU to the host waits. In eager the step's Python would, and that is not replayed."""
    if operator is aten._to_copy.default and args[0].is_cuda and kwargs.get("non_blocking"):
        return args, kwargs | {"non_blocking": False}
    if operator is aten.copy_.default and args[0].is_cpu and getattr(args[1], "is_cuda", False):
        return args[:2], {}
    return args, kwargs


def without_template(operator: OpOverload, result: Any) -> Call | None:
    """The same tensor from a factory, for operators that read an argument's shape and not its data."""
    if operator not in _EMPTY and not (operator in _FILLED and result.is_contiguous()):
        return None
    options = {"dtype": result.dtype, "device": result.device}
    if operator in _EMPTY:
        return aten.empty_strided.default, (list(result.shape), list(result.stride())), options
    return aten.full.default, (list(result.shape), _FILLED[operator]), options


def flops(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    """Floating-point operations of matrix products, convolutions and attention; other kernels count as none."""
    target = str(operator)
    backward = "backward" in target
    if target.startswith("aten._scaled_dot_product"):  # PyTorch's formulas lack the CPU, and in 2.11 grouped heads
        query, key = args[backward], args[backward + 1]
        return (10 if backward else 4) * math.prod(query.shape) * key.shape[-2]
    if target.startswith(("aten.mkldnn_rnn_layer", *_FUSED_ATTENTION)):  # each row of the input meets each weight
        rows, weights = math.prod(args[0].shape[:-1]), _FUSED_ATTENTION.get(target, (1, 2))
        attention = 4 * args[0].numel() * args[0].shape[-2] if target in _FUSED_ATTENTION else 0
        return (4 if backward else 2) * rows * sum(args[at].numel() for at in weights) + attention
    formula = flop_registry.get(operator.overloadpacket)
    count = int(formula(*args, **kwargs, out_val=result)) if formula else 0
    if operator is aten.convolution_backward.default and not args[-1][0]:
        return count // args[-2]  # PyTorch's formula for the weight's gradient leaves out the groups
    return count
