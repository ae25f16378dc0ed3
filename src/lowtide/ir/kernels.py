"""What PyTorch's schemas say about its operators, and what they leave out."""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from lowtide.ir import libraries
from lowtide.ir.calls import Extent, Number
from lowtide.private import OpOverload, schema

aten = torch.ops.aten

RUNNING_STATISTICS = (3, 4)
"""Positions of the running mean and variance among a batch norm's arguments, forward and backward."""
_BATCH_NORMS = {aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default}
_FUSED_ATTENTION = {
    "aten._transformer_encoder_layer_fwd.default": (3, 5, 14, 16),
    "aten._native_multi_head_attention.default": (5, 7),
}
"""The positions of each one's weight matrices."""
_OTHER_DTYPE = {
    f"aten.{name}.{overload}": place
    for name, place in (("mm", 0), ("bmm", 0), ("addmm", 1), ("baddbmm", 1))
    for overload in ("dtype", "dtype_out")
}
"""Products whose result has another type than their operands, and the position of the left operand."""
_COPIES = aten._to_copy.default, aten.copy_.default
_GRAD_MODE_READERS = {aten.mkldnn_rnn_layer.default}
_SILENT_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "lift"}
"""Their results share the bytes of their first argument, though their schemas do not say so."""
_QUESTIONS = {
    *("size", "stride", "dim", "numel", "storage_offset", "is_contiguous", "is_same_size", "is_set_to"),
    *("sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "sym_is_contiguous", "is_strides_like_format"),
    *("is_non_overlapping_and_dense", "dense_dim", "sparse_dim", "_nnz", "is_coalesced", "_has_same_storage_numel"),
    *("_fused_sdp_choice", "_use_cudnn_ctc_loss", "_efficientzerotensor"),
}
"""They need no tensor's data."""
_UNTAGGED_POINTWISE = {"_to_copy", "copy_", "fill_", "zero_", "masked_fill", "masked_fill_", "gelu", "gelu_backward"}
_MAX_LENGTHS = 2**14
_UNDECLARED_WRITES = dict.fromkeys(
    ("batch_norm_update_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"),
    ("running_mean", "running_var"),
)
_NEVER_WRITTEN = {"bitsandbytes.optimizer_update_8bit_blockwise.default": ("qmap1", "qmap2")}
"""Tables that all parameters share. As writes they would keep the updates in eager's order."""
_IGNORES_AUTOCAST = re.compile(
    r"(_?(log_)?softmax|native_(dropout|(layer|batch|group)_norm)|mean|sum|var(_mean)?|a?max|a?min|cat|stack|repeat|clone"
    r"|embedding|index(_select|_put|_add)?|gather|scatter(_add)?|constant_pad_nd|tri[lu]|flip|roll|sort|topk|arg(max|min)"
    r"|(adaptive_)?(max|avg)_pool.*|upsample.*|bernoulli|uniform|normal|rand.*|arange|full|zeros|ones|empty.*|.*_like"
    r"|new_.*|scalar_tensor|any|all|foreach_.*|fused_.*|amp_.*|nll_loss.*|slice|select|local_scalar_dense)"
    r"(_(dense_)?backward(_data)?)?"
)
"""PyTorch's kernels that are known to call no operator which autocast changes. Any other may, as `affine_grid` does."""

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
    "mul.Scalar": "mul.out",  # `mul_.Scalar` first rounds its number to 16 bits
    "div.Scalar": "div_.Scalar",
    "add.Scalar": "add_.Scalar",
    "masked_fill.Scalar": "masked_fill_.Scalar",
}
WRITERS = {f"aten.{target}": f"aten.{writer}" for target, writer in _WRITERS.items()}


@cache
def needs_no_data(operator: OpOverload) -> bool:
    """Whether it only makes a view, changes a tensor's shape, or answers a question about shapes."""
    name, returns = operator.overloadpacket.__name__, schema(operator).returns
    if operator.namespace != "aten":
        return operator.namespace in ("prim", "profiler")
    if name in _SILENT_VIEWS or name in _QUESTIONS:
        return True
    if torch.Tag.inplace_view in operator.tags:
        return "resize" not in name
    return bool(returns) and all(each.alias_info and not each.alias_info.is_write for each in returns)


def holds_lengths(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether it makes a short, empty list of integers on the host. PyTorch's C++ fills such lists by pointer."""
    if operator is not aten.empty.memory_format or torch.device(kwargs.get("device") or "cpu").type != "cpu":
        return False
    return kwargs.get("dtype") in (torch.int32, torch.int64) and len(args[0]) == 1 and args[0][0] <= _MAX_LENGTHS


def is_pure(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return libraries.kind_of(operator, args, kwargs) is not libraries.Kind.IMPURE


@cache
def heeds_autocast(operator: OpOverload) -> bool:
    """Whether its kernel may compute otherwise while autocast is on."""
    if libraries.is_foreign(operator):
        return True
    ignores = is_pointwise(operator) or _IGNORES_AUTOCAST.fullmatch(operator.overloadpacket.__name__.strip("_"))
    return operator.namespace == "aten" and not ignores


@cache
def is_pointwise(operator: OpOverload) -> bool:
    """Whether each element of its results depends only on the same element of each operand, after broadcasting."""
    tagged = torch.Tag.pointwise in operator.tags or operator.overloadpacket.__name__ in _UNTAGGED_POINTWISE
    return tagged and operator.namespace == "aten" and not any(each.is_out for each in schema(operator).arguments)


@cache
def argument_kinds(operator: OpOverload) -> dict[str, type | None]:
    """`Number` where a number changes a result's values alone, and `Extent` where it is a size."""
    name, own = operator.overloadpacket.__name__, operator.namespace == "aten"
    numbers = ("Tensor", "number", "float", "Optional[number]", "Optional[float]", "Optional[Tensor]", "List[number]")

    def kind(argument: Any) -> type | None:
        if libraries.is_foreign(operator):  # any of its numbers may be a size, if it has results to have one
            is_numeric = re.fullmatch(
                r"(Optional\[)?(List\[)?(int|SymInt|float|Scalar|number)\]*", argument.real_type.annotation_str
            )
            return (Extent if schema(operator).returns else Number) if is_numeric else None
        if "SymInt" in argument.real_type.str() or ("range" in name and str(argument.type) == "number"):
            return Extent
        is_launch_number = operator.namespace == "lowtide" and argument.name == "numbers"
        return Number if is_launch_number or (own and str(argument.type) in numbers) else None

    return {argument.name: kind(argument) for argument in schema(operator).arguments}


@cache
def argument_names(operator: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in schema(operator).arguments)


@cache
def taking_generator(operator: OpOverload) -> OpOverload | None:
    """The overload that takes the same arguments and a generator, if there is one."""
    own = [(each.name, str(each.type)) for each in schema(operator).arguments if each.name != "generator"]
    for overload in (operator, *(getattr(operator.overloadpacket, name) for name in operator.overloadpacket)):
        named = [(each.name, str(each.type)) for each in schema(overload).arguments]
        if [pair for pair in named if pair[0] != "generator"] == own != named:
            return overload
    return None


def bound(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The given arguments by name."""
    return dict(zip(argument_names(operator), args, strict=False)) | kwargs


@cache
def written_names(operator: OpOverload) -> tuple[str, ...]:
    declared = [arg.name for arg in schema(operator).arguments if arg.alias_info and arg.alias_info.is_write]
    undeclared = _UNDECLARED_WRITES.get(operator.overloadpacket.__name__, ()) if operator.namespace == "aten" else ()
    return tuple(name for name in (*declared, *undeclared) if name not in _NEVER_WRITTEN.get(str(operator), ()))


def silently_written(operator: OpOverload, args: Sequence[Any]) -> list[Any]:
    """Running statistics, which a training batch norm updates though its schema is silent. No result reads them."""
    training = operator in _BATCH_NORMS and args[5]
    return [args[at] for at in RUNNING_STATISTICS if training and args[at] is not None]


def is_random(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if not has_dropout(operator):
        return torch.Tag.nondeterministic_seeded in operator.tags
    # Its backward repeats the forward's draws from a seed that it is given.
    return not re.search("back|bwd", str(operator)) and bool(bound(operator, args, kwargs).get("dropout_p"))


@cache
def has_dropout(operator: OpOverload) -> bool:
    """Whether it is like an attention: it draws for its dropout alone, and as much as its shapes say."""
    is_alike = libraries.is_foreign(operator) or "attention" in str(operator)
    return is_alike and libraries.has_dropout_rate(operator)


def run_fake(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The operator on fake tensors, with the faults of some fake kernels put right."""
    if operator is aten._transformer_encoder_layer_fwd.default:  # PyTorch 2.11 has none
        return args[0].new_empty(args[0].shape)
    if operator is aten.native_layer_norm_backward.default:  # the real one's results are always contiguous
        return tuple(each if each is None else each.contiguous() for each in operator(*args, **kwargs))
    if str(operator) in _OTHER_DTYPE:  # PyTorch 2.11 has none that works
        named = bound(operator, args, kwargs)
        left, right = args[_OTHER_DTYPE[str(operator)] :][:2]
        return (
            named["out"]
            if "out" in named
            else left.new_empty((*left.shape[:-1], right.shape[-1]), dtype=named["out_dtype"])
        )
    # The one for grouped products, which mixtures of experts use, takes only the types that a GPU does.
    if str(operator) != "aten._grouped_mm.default" or args[0].dtype is torch.bfloat16:
        return operator(*args, **kwargs)
    left, right = args[:2]
    rows, columns = left.shape[-2], right.shape[-1]
    groups = () if left.dim() != right.dim() else left.shape[:1] if left.dim() == 3 else args[2].shape
    return left.new_empty((*groups, rows, columns))


def reads_grad_mode(operator: OpOverload) -> bool:
    return operator in _GRAD_MODE_READERS or libraries.is_foreign(operator)


def deferrable(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Arguments that give the same results if the kernel runs later than it is issued."""
    training_norm = operator is aten.native_batch_norm_backward.default and args[7]
    if training_norm or operator is aten.cudnn_batch_norm_backward.default:  # it ignores the running statistics
        return (*args[:3], None, None, *args[5:]), kwargs
    # A copy to or from the host waits for itself, since the wait that the step's Python makes would come too early.
    if unawaited_source(operator, args, kwargs) is not None:
        return (args[:2], {}) if operator is aten.copy_.default else (args, kwargs | {"non_blocking": False})
    return args, kwargs


def unawaited_source(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The source, if this is a `non_blocking` copy between the host and a GPU."""
    if operator not in _COPIES or not bound(operator, args, kwargs).get("non_blocking"):
        return None
    source, device = (args[1], args[0].device) if operator is aten.copy_.default else (args[0], kwargs.get("device"))
    crosses = torch.is_tensor(source) and device is not None and source.device.type != torch.device(device).type
    return source if crosses else None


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
    if operator is aten.convolution_backward.default:  # each gradient is as much work as the convolution
        return 2 * args[1 if args[7] else 0].numel() * math.prod(args[2].shape[1:]) * sum(args[-1][:2])
    formula = flop_registry.get(operator.overloadpacket)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0
