"""Made-up operands for a kernel, so that it can be run without the step that issued it."""

import math
import mmap
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from lowtide import private
from lowtide.ir import kernels, libraries, masks, switches
from lowtide.ir.calls import KernelCall, Layout, View, views
from lowtide.ir.tensors import arguments, find_operator, start_bytes_of, tensor_in

UNTOUCHED_BYTES = 64 * 2**20
"""Beside a real model, an input this large is left as untouched pages, since this work counts against the budget."""
_TAKES_ZEROS = re.compile(
    r"embedding(_dense_backward|_bag.*)?|nll_loss.*|.*max_pool.*|.*attention.*|.*batch_norm.*|native_dropout_backward"
    r"|index(_select|_add|_put)?|gather|scatter(_add)?|to_copy|copy|fill|zero|cat|sum|cumsum|any|all|tri[lu]"
    r"|constant_pad_nd|fused|loss_gradient|clone|sort|topk|max|min|.*_like|new_.*|random|bernoulli|masked_scatter|index_by_mask|.*attn.*"
    r"|gem[mv]_4bit|dequantize_(4bit|blockwise)|optimizer_update_.*|int8_(linear_matmul|scaled_mm|mm_dequant)"
)

Weights = Mapping[int, torch.Tensor] | None
"""A real model's tensors by value, which are read in place of a scratch copy. None where no model is in memory."""


def operands(call: KernelCall) -> list[View]:
    return list(views((call.args, call.kwargs)))


def takes_any_data(target: str, call: KernelCall) -> bool:
    """Whether scratch data cannot fail an assertion inside the kernel: its integers are zeros, and its masks true."""
    if "assert" in target:
        return False
    if all(view.layout.is_floating for view in operands(call)):
        return True
    kernel = find_operator(target)
    return torch.Tag.pointwise in kernel.tags or bool(_TAKES_ZEROS.fullmatch(kernel.overloadpacket.__name__.strip("_")))


def can_run(target: str, call: KernelCall) -> bool:
    """Whether running it on scratch data harms nothing. PyTorch's kernels for the CPU raise an error for bad data."""
    device = device_of(call)
    if device.type == "cuda" and not torch.cuda.is_available():
        return False
    kind = libraries.kind_of(find_operator(target), *arguments(call, _no_elements))
    is_checked = kind is libraries.Kind.PYTORCH and device.type == "cpu"
    return kind is not libraries.Kind.IMPURE and (is_checked or takes_any_data(target, call))


def _no_elements(view: View) -> torch.Tensor:
    return torch.empty(0, dtype=getattr(torch, view.layout.dtype), device=view.layout.device)


def scratch_arguments(
    target: str, call: KernelCall, weights: Weights, integer: int = 0, generator: torch.Generator | None = None
) -> tuple[list[Any], dict[str, Any]]:
    """`integer` fills each tensor that is not floating-point."""
    kernel = find_operator(target)
    named = kernels.bound(kernel, call.args, dict(call.kwargs))
    written = {view.value for name in kernels.written_names(kernel) for view in views(named.get(name))}
    written |= {view.value for view in kernels.silently_written(kernel, call.args)}
    homes: dict[int, tuple[torch.UntypedStorage, int]] = {}
    given = operands(call)
    for value, layout, _ in given:
        if value in homes:
            continue
        if weights and value in weights and value not in written:
            homes[value] = private.storage_of(weights[value]), start_bytes_of(weights[value])
            continue
        alike = [other.layout for other in given if other.value == value]
        start = min(each.start_bytes for each in alike) // 64 * 64
        size_bytes = max(each.start_bytes + each.span_bytes for each in alike) - start
        used_bytes = sum(math.prod(each.shape) * each.item_bytes for each in alike)
        is_vast = size_bytes >= min(UNTOUCHED_BYTES, max(2**20, 8 * used_bytes))  # as for one column of a dataset
        free = weights is not None and is_vast and value not in written and not integer
        storage = _untouched(size_bytes) if free and layout.device == "cpu" else _filled(size_bytes, layout, integer)
        homes[value] = storage, -start
    args, kwargs = arguments(call, lambda v: tensor_in(homes[v.value][0], v.layout, homes[v.value][1]), generator)
    _limit_masks(target, args)
    return args, kwargs


def _limit_masks(target: str, args: list[Any]) -> None:
    """A mask may choose no more places than there are values to put in them."""
    if target == masks.TARGET:
        args[1].fill_(True).view(-1)[args[3] :] = False
    elif "masked_scatter" in target and "backward" not in target:
        args[1].zero_()
    elif "index_put" in target and len(given := [index for index in args[1] if index is not None]) == 1:
        (mask,), values = given, args[2]
        rows = values.dim() - 1 - (args[0].dim() - len(args[1]) - mask.dim() + 1)
        if mask.dtype is torch.bool and mask.is_contiguous() and rows >= 0 and values.shape[rows] > 1:
            mask.view(-1)[values.shape[rows] :] = False


def runner(
    target: str, call: KernelCall, args: list[Any], kwargs: dict[str, Any], generator: torch.Generator
) -> Callable[[], Any]:
    """Runs the kernel on these arguments. A random one draws from `generator`, and from no other."""
    kernel = find_operator(target)
    random, is_inner = kernels.is_random(kernel, args, kwargs), call.autocast or libraries.is_foreign(kernel)
    overload = kernels.taking_generator(kernel) if random else None
    if overload and kernels.argument_names(overload).index("generator") >= len(args):
        kernel, kwargs, random = overload, kwargs | {"generator": generator}, False
    entry = private.entry_point(kernel)

    def run() -> Any:
        with torch.set_grad_enabled(call.grad), switches.as_issued(call.autocast) if is_inner else nullcontext():
            if not random:
                return entry(*args, **kwargs)
            with as_default(generator):
                return entry(*args, **kwargs)

    return run


def default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()  # there are none before
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


@contextmanager
def as_default(generator: torch.Generator) -> Iterator[None]:
    """For the few kernels that take no generator: they draw from this one, and the default is left as it was."""
    default = default_generator(generator.device)
    kept = default.get_state()
    default.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(default.get_state())
        default.set_state(kept)


def device_of(call: KernelCall) -> torch.device:
    """Where a kernel runs."""
    devices = [view.layout.device for view in views(call)]
    return torch.device(max(devices, default="cpu"))


def _untouched(size_bytes: int) -> torch.UntypedStorage:
    """Zeros that take no memory while they are only read."""
    return private.storage_of(torch.frombuffer(mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8))


@cache
def _pattern() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(4093, generator=generator, dtype=torch.float32, device="cpu") * 0.8 + 0.1


def _filled(size_bytes: int, layout: Layout, integer: int) -> torch.UntypedStorage:
    """Varied numbers between 0 and 1, which are valid as probabilities, logarithms and divisors."""
    flat = torch.empty(-(-size_bytes // layout.item_bytes), dtype=getattr(torch, layout.dtype), device=layout.device)
    if not layout.is_floating:
        return private.storage_of(flat.fill_(layout.dtype == "bool" or integer))
    pattern = _pattern().to(flat)  # a copy from the host would broadcast it there first
    if len(flat) <= len(pattern):
        return private.storage_of(flat.copy_(pattern[: len(flat)]))
    whole = len(flat) - len(flat) % len(pattern)
    flat[:whole].view(-1, len(pattern)).copy_(pattern)
    flat[whole:].copy_(pattern[: len(flat) - whole])
    return private.storage_of(flat)
