"""Along which dimensions a kernel's work is independent, written as an einsum would write it.

Dimensions of its tensors that have the same label belong together: cut them alike, and the kernel gives the same cut
of its results. A dimension with no label must stay whole.
"""

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from lowtide.ir import kernels, loss_gradient
from lowtide.ir.calls import KernelCall, views
from lowtide.ir.tensors import find_operator

Labels = tuple[int | None, ...]


class Kind(Enum):
    """What decides whether a cut keeps the bits."""

    MOVE = auto()
    """It copies, picks or fills, or rounds each result once in a fixed way."""
    POINTWISE = auto()
    SOFTMAX = auto()
    REDUCTION = auto()
    LIBRARY = auto()
    """A library chooses its kernel by the shapes."""


class Dimensions(NamedTuple):
    labels: tuple[Labels, ...]
    """For each of the call's views, operands first."""
    kind: Kind
    summed: frozenset[int] = frozenset()
    """The labels that it sums over. Its results are then the sums of those for the pieces."""
    broadcasts: bool = False


SHAPE_ARGUMENTS = {
    **dict.fromkeys(("aten.empty.memory_format", "aten.empty_strided.default", "aten.full.default"), 0),
    **dict.fromkeys(("aten.zeros.default", "aten.ones.default"), 0),
    "aten.slice_backward.default": 1,
}
"""The position of the argument that is the result's shape."""
_PRODUCTS: dict[str, tuple[Labels, ...]] = {
    "mm": ((1, 3), (3, 2), (1, 2)),
    "bmm": ((0, 1, 3), (0, 3, 2), (0, 1, 2)),
}
_INNER = 3
_ALONG_ONE = {
    **dict.fromkeys(("_softmax", "_log_softmax", "_safe_softmax"), Kind.SOFTMAX),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), Kind.SOFTMAX),
    **dict.fromkeys(("gather", "scatter", "scatter_", "scatter_add", "scatter_add_"), Kind.MOVE),
    **dict.fromkeys(("slice_backward", "cat"), Kind.MOVE),
}
"""They work along their argument `dim`, on tensors of one rank."""
SUMS = "aten.sum.dim_IntList", "aten.mean.dim"
_REDUCTIONS = {
    **dict.fromkeys((*SUMS, "aten.sum.default"), Kind.REDUCTION),
    "aten.logsumexp.default": Kind.REDUCTION,
    **dict.fromkeys(("aten.amax.default", "aten.amin.default", "aten.argmax.default", "aten.max.dim"), Kind.MOVE),
    **dict.fromkeys(("aten.min.dim", "aten.any.dim", "aten.all.dim"), Kind.MOVE),
}
_POOLS = {f"{name}{end}" for name in ("max_pool2d_with_indices", "avg_pool2d") for end in ("", "_backward")}
NO_REDUCTION = 0
"""As a loss's argument `reduction`."""


def dimensions_of(target: str, call: KernelCall) -> Dimensions | None:
    """None for a kernel that lowtide does not know how to cut."""
    if target == loss_gradient.TARGET:
        return Dimensions(((None, 1), (None, None), (None, None), (1,), (None, 1)), Kind.LIBRARY)
    if not target.startswith("aten.") or call.first_run_only:
        return None
    kernel, layouts = find_operator(target), [view.layout for view in views(call)]
    name, ranks = target.split(".")[1], [len(layout.shape) for layout in layouts]
    named = kernels.bound(kernel, call.args, dict(call.kwargs))
    if len({each.device for each in layouts if each.shape}) != 1:
        return None
    if target in ("aten.mm.out", "aten.addmm_.default"):
        *factors, total = _PRODUCTS["mm"]
        return Dimensions((*factors, total) if name == "mm" else (total, *factors), Kind.LIBRARY)
    if set(kernels.written_names(kernel)) - {"self"}:
        return None
    if kernels.is_pointwise(kernel):
        labels = tuple(tuple(range(max(ranks) - rank, max(ranks))) for rank in ranks)
        return Dimensions(labels, Kind.POINTWISE, broadcasts=True)
    if SHAPE_ARGUMENTS.get(target) == 0:
        return Dimensions((tuple(range(ranks[0])),), Kind.MOVE)
    if target in ("aten.mm.default", "aten.bmm.default"):
        return Dimensions(_PRODUCTS[name], Kind.LIBRARY, frozenset([_INNER]))
    if target in ("aten.addmm.default", "aten.baddbmm.default"):
        product = _PRODUCTS["mm" if name == "addmm" else "bmm"]
        return Dimensions((product[-1][ranks[-1] - ranks[0] :], *product), Kind.LIBRARY, broadcasts=True)
    if name in _ALONG_ONE and len(set(ranks)) == 1:
        return Dimensions((_all_but(ranks[0], [named.get("dim", 0)]),) * len(ranks), _ALONG_ONE[name])
    if target in _REDUCTIONS:
        dim = named.get("dim")
        dims = range(ranks[0]) if dim in (None, ()) else dim if isinstance(dim, tuple) else [dim]
        return _reduction(ranks, _all_but(ranks[0], dims), _REDUCTIONS[target], sums=name == "sum")
    if name == "nll_loss_forward" and ranks[0] == 2 and named["reduction"] == NO_REDUCTION and not call.results[1]:
        return Dimensions(((0, None), (0,), *[(None,)] * bool(named["weight"]), (0,)), Kind.MOVE)
    if name == "nll_loss_backward" and ranks[1] == 2:
        by_row: Labels = (0,) if named["reduction"] == NO_REDUCTION else (None,) * ranks[0]
        return Dimensions((by_row, (0, None), (0,), *[(None,)] * bool(named["weight"]), (), (0, None)), Kind.MOVE)
    if name in _POOLS and set(ranks) == {4}:
        return _by_sample(ranks, range(len(ranks)), Kind.MOVE)
    if name == "convolution":
        return _by_sample(ranks, (0, len(ranks) - 1), Kind.LIBRARY)
    if name == "convolution_backward" and not call.results[0]:
        return _by_sample(ranks, (0, 1), Kind.LIBRARY)._replace(summed=frozenset([0]))
    if name == "convolution_backward" and not any(call.results[1:]):
        return _by_sample(ranks, (0, 1, 3), Kind.LIBRARY)
    return None


def _all_but(rank: int, dims: Iterable[int]) -> Labels:
    whole = {dim % max(1, rank) for dim in dims}
    return tuple(None if dim in whole else dim for dim in range(rank))


def _reduction(ranks: list[int], kept: Labels, kind: Kind, sums: bool) -> Dimensions:
    result = kept if ranks[1] == ranks[0] else tuple(label for label in kept if label is not None)
    summed = frozenset(dim for dim, label in enumerate(kept) if label is None and sums)
    return Dimensions((tuple(range(ranks[0])) if sums else kept, *[result] * (len(ranks) - 1)), kind, summed)


def _by_sample(ranks: list[int], batched: Iterable[int], kind: Kind) -> Dimensions:
    places = set(batched)
    labels = (tuple(0 if at in places and not dim else None for dim in range(rank)) for at, rank in enumerate(ranks))
    return Dimensions(tuple(labels), kind)
