"""Whether a cut keeps an operator's bits. PyTorch's own kernels can be reasoned about. A library's must be tried."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from lowtide.core.graph import Cut
from lowtide.ir.calls import KernelCall, Layout, Named, Number, Part, Trial, View, views
from lowtide.ir.dimensions import SUMS, Kind
from lowtide.rewrite.tiles.axes import ROWS, Tile, period_bytes
from lowtide.rewrite.tiles.members import Member

Tester = Callable[[Trial], bool]
"""Whether an operator was seen to give the same bits in parts."""

_LANES, _GRAIN, _GPU_ALIGNMENT_BYTES = 64, 32768, 16
_SAME_IN_EVERY_LANE = {
    *("add", "sub", "rsub", "mul", "div", "neg", "abs", "exp", "log", "relu", "threshold_backward", "where"),
    *("masked_fill", "to_copy", "copy", "clone", "fill", "zero", "eq", "ne", "lt", "le", "gt", "ge", "isnan"),
    *("isinf", "isneginf", "logical_not", "logical_and", "logical_or", "bitwise_not", "bitwise_and", "bitwise_or"),
}
"""The CPU finishes most pointwise loops with scalar code, which may round differently. For these it does not."""
_SAME_IN_MOST_BUILDS = {"tanh", "tanh_backward", "sigmoid_backward", "clamp", "maximum", "minimum"}
"""Both kinds of code have the same formula, but the compiler may have fused its steps in only one."""
_IN_PLACE_PRODUCTS = {"aten.mm.out": ("aten.mm.default", -1), "aten.addmm_.default": ("aten.addmm.default", 0)}
"""Each as the product that makes its result, and the place of the view that it writes."""
_PROBE_ROWS, _PROBE_WIDTH = 4096, 7
"""A row is shorter than any loop of vectors."""


def keeps_bits(member: Member, cut: Cut, tester: Tester) -> bool:
    on_cpu = all(view.layout.device == "cpu" for view in member.views)
    if member.summed:
        return False
    match member.kind:
        case Kind.MOVE:
            return True
        case Kind.POINTWISE:
            if not on_cpu or _has_one_rounding(member) or _fills_every_lane(member, cut):
                return True
            return _name(member) in _SAME_IN_MOST_BUILDS and tester(_in_scalar_code(member))
        case Kind.SOFTMAX:
            return _works_along_rows(member) and (on_cpu or _keeps_alignment(member, cut))
        case Kind.REDUCTION if on_cpu and _works_along_rows(member):
            shortest = member.tile_views(cut, cut.count - 1)[-1].layout
            return math.prod(shortest.shape) > 1  # else threads share the one row
        case Kind.REDUCTION if on_cpu and not (member.operator.target in SUMS and _sums_across_rows(member)):
            return False
        case Kind.REDUCTION if member.views[-1].layout.item_bytes < 4:  # so few and short results would prove nothing
            return False
    return tester(_as_product(Trial(member.operator.target, member.call, tuple(_parts(member, cut)))))


def _as_product(trial: Trial) -> Trial:
    """A trial writes a product into a tensor of the result's layout in any case, so these reach the same kernel."""
    if trial.target not in _IN_PLACE_PRODUCTS:
        return trial
    target, at = _IN_PLACE_PRODUCTS[trial.target]

    def with_result(call: KernelCall) -> KernelCall:
        kwargs = tuple(pair for pair in call.kwargs if pair[0] != "out")
        return replace(call, kwargs=kwargs, results=(list(views(call))[at],))

    parts = (Part(with_result(each.call), each.sources + each.sources[:1] * (at == 0)) for each in trial.parts)
    return Trial(target, with_result(trial.call), tuple(parts))


def _sums_across_rows(member: Member) -> bool:
    """Whether the innermost dimension stays, so that there are many results to compare."""
    layout, dim = member.views[0].layout, member.call.args[1]
    dims = {each % len(layout.shape) for each in dim} if isinstance(dim, tuple) and dim else None
    innermost = min(range(len(layout.shape)), key=lambda at: _by_stride((layout.stride[at], layout.shape[at])))
    return dims is not None and innermost not in dims and all(layout.stride)


def _parts(member: Member, cut: Cut) -> Iterator[Part]:
    for index in range(cut.count):
        pairs = zip(member.views, member.axes, strict=True)
        slices = [Tile(axis, index, cut.count, cut.even, False)(v.layout) if axis else v.layout for v, axis in pairs]
        yield Part(member.call_on(member.tile_views(cut, index)), tuple(slices))


def _in_scalar_code(member: Member) -> Trial:
    """Asks whether a small, flat tensor gives the same bits as one whose short rows lie apart."""

    def probe(view: View, row_step: int) -> View:
        layout = view.layout._replace(shape=(_PROBE_ROWS, _PROBE_WIDTH), stride=(row_step, 1), offset=0)
        return View(view.value, layout) if view.layout.shape else view

    flat = [probe(view, _PROBE_WIDTH) for view in member.views]
    apart = [probe(view, _PROBE_WIDTH + (at < member.operand_count)) for at, view in enumerate(member.views)]
    part = Part(member.call_on(apart), tuple(view.layout for view in flat))
    return Trial(member.operator.target, member.call_on(flat), (part,))


def _name(member: Member) -> str:
    return member.operator.target.split(".")[1].strip("_")


def _has_one_rounding(member: Member) -> bool:
    options = dict(member.call.kwargs)
    name, alpha = _name(member), options.get("alpha", 1)
    scaled = isinstance(alpha, Number) or alpha != 1 or (name in ("add", "sub", "rsub") and len(member.call.args) > 2)
    is_real = not any("complex" in view.layout.dtype for view in member.views)
    return name in _SAME_IN_EVERY_LANE and is_real and not scaled and not options.get("rounding_mode")


def _fills_every_lane(member: Member, cut: Cut) -> bool:
    """Whether no thread's share of any loop ends in scalar code, neither in the whole nor in a tile."""
    _, at = next(member.products())
    tiles = {index: member.tile_views(cut, index) for index in {0, cut.count - 2, cut.count - 1}}
    return all(_has_full_loops(member.call, each[at].layout, each) for each in (member.views, *tiles.values()))


def _has_full_loops(call: KernelCall, result: Layout, used: Sequence[View]) -> bool:
    order, innermost = result.addressing().stride, min(zip(result.stride, result.shape, strict=True), key=_by_stride)
    is_flat = all(math.prod(v.layout.shape) == 1 or v.layout.addressing().stride == order for v in used)
    return fills_lanes(math.prod(result.shape), call.switches) and (is_flat or not innermost[1] % _LANES)


def fills_lanes(elements: int, switches: Named) -> bool:
    """Whether each thread's share of a flat loop on the CPU is a whole number of vectors."""
    threads = dict(switches).get("threads", torch.get_num_threads())
    share = -(-elements // max(1, min(threads, -(-elements // _GRAIN))))
    return not (elements % _LANES or share % _LANES)


def _by_stride(pair: tuple[int, int]) -> tuple[bool, int]:
    return pair[1] == 1, pair[0]


def _works_along_rows(member: Member) -> bool:
    """Whether each result comes from one run of neighbouring elements, along the last dimension."""
    layout, dim = member.views[0].layout, member.call.args[2 if "backward" in member.operator.target else 1]
    dims = dim if isinstance(dim, tuple) else (dim,)
    is_last = len(dims) == 1 and dims[0] in (-1, len(layout.shape) - 1)
    return is_last and (member.kind is Kind.SOFTMAX or (layout.stride[-1] == 1 and layout.shape[-1] > 1))


def _keeps_alignment(member: Member, cut: Cut) -> bool:
    layout, axis = member.views[-1].layout, member.axes[-1]
    if layout.stride[axis[-1]] * layout.item_bytes % _GPU_ALIGNMENT_BYTES == 0:
        return True
    return not cut.even and (member.length % ROWS == 0 or period_bytes(layout, axis) == layout.span_bytes)
