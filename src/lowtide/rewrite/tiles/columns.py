"""Gives a head's weight gradient a second way to the gradient of the logits, one that can be cut by columns.

The weight's gradient sums over rows, so tiles of rows would change its bits, and tiles of columns keep them. A softmax
needs whole rows. But once the tiles of rows have left two numbers for each row, its maximum and the logarithm of its
sum, any column can be worked out alone. That costs the logits' product once more.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lowtide.core.graph import Graph, Operator
from lowtide.ir import loss_gradient
from lowtide.ir.calls import Constant, Derived, Extent, KernelCall, Layout, View, derived, views, with_views
from lowtide.ir.dimensions import Kind
from lowtide.rewrite.editor import Editor, kernel_like
from lowtide.rewrite.tiles.members import cuttable, with_own_shape

AGAIN = "/again"
"""How the names of the operators on the second way end."""
_PRODUCTS = "aten.mm.default", "aten.addmm.default"
_SOFTMAX, _SOFTMAX_BACKWARD = "aten._log_softmax.default", "aten._log_softmax_backward_data.default"
_LOSS_BACKWARD = "aten.nll_loss_backward.default"


def redo_by_columns(graph: Graph, wanted: Callable[[Operator], bool]) -> Graph:
    """`wanted` is asked about each product that sums a cross entropy's gradient over its rows."""
    for name in [each.name for each in graph.operators if each.target == _SOFTMAX_BACKWARD]:
        head = _Head(graph, next(each for each in graph.operators if each.name == name))
        if (product := head.weight_gradient()) and wanted(product) and head.can_redo(product.reads):
            graph = head.redone(product)
    return graph


class _Head:
    def __init__(self, graph: Graph, backward: Operator) -> None:
        self._graph, self._backward, self._editor = graph, backward, Editor(graph)
        self._incoming, self._scores = _call(backward).args[:2]
        self._readers = defaultdict[int, list[int]](list)
        for at, operator in enumerate(graph.operators):
            for value in operator.reads:
                self._readers[value].append(at)
        self._last_reader = 0
        self._again: dict[int, int] = {}
        self._added: list[Operator] = []

    def _maker(self, value: int) -> Operator | None:
        return self._graph.operators[self._graph.producers[value]] if value in self._graph.producers else None

    def weight_gradient(self) -> Operator | None:
        """None unless the gradient reaches it through pointwise operators, and nothing else needs that whole."""
        (value,), operators, layout = self._backward.makes, self._graph.operators, self._scores.layout
        softmax, loss = self._maker(self._scores.value), self._maker(self._incoming.value)
        if not (softmax and loss) or (softmax.target, loss.target) != (_SOFTMAX, _LOSS_BACKWARD):
            return None
        used = (_call(softmax).args[0], *_call(softmax).results, self._incoming, *_call(self._backward).results)
        if len(layout.shape) != 2 or not layout.is_contiguous or layout.item_bytes < 4:
            return None
        if _call(softmax).args[1] not in (1, -1) or _call(loss).args[3] or any(v.layout != layout for v in views(used)):
            return None
        while len(readers := [operators[at] for at in self._readers[value]]) == 1 and _is_pointwise(readers[0]):
            (value,) = readers[0].makes
        if any(reader.target != _PRODUCTS[0] for reader in readers):
            return None
        sums = [each for each in readers if _call(each).args[0].layout.shape[1] == layout.shape[0]]
        self._last_reader = max(self._readers[value], default=0)
        uses = (at for each in sums for at in self._readers[each.makes[0]])
        return sums[0] if len(sums) == 1 and all(at > self._last_reader for at in uses) else None

    def _is_large(self, value: int) -> bool:
        """Whether it has an element for each logit."""
        maker = self._maker(value)
        results = _call(maker).results if maker and isinstance(maker.call, KernelCall) else ()
        layouts = [view.layout for view in results if view and view.value == value]
        return any(e.span_bytes // e.item_bytes == self._size and e.shape[-1] == self._width for e in layouts)

    @property
    def _width(self) -> int:
        return self._scores.layout.shape[1]

    @property
    def _size(self) -> int:
        return self._scores.layout.shape[0] * self._width

    def can_redo(self, values: tuple[int, ...]) -> bool:
        """Whether all that these are made from is a product, or follows from one column by column."""
        written = {old for each in self._graph.operators[: self._last_reader + 1] for old, _ in each.writes}
        waiting = [value for value in values if self._is_large(value)]
        while waiting and (maker := self._maker(waiting.pop())):
            if written.intersection(maker.reads):
                return False
            if maker is self._backward:
                waiting.append(self._scores.value)
            elif _is_pointwise(maker) or maker is self._maker(self._scores.value):
                waiting += filter(self._is_large, maker.reads)
            elif maker.target not in _PRODUCTS:
                return False
        return True

    def redone(self, product: Operator) -> Graph:
        editor, names = self._editor, [each.name for each in self._graph.operators]
        call = with_views(_call(product), lambda view: view if view.value in product.makes else self._redone(view))
        own = replace(kernel_like(product, AGAIN[1:], product.target, call), flops=product.flops)
        editor.replace(product.name, *self._added, own)
        names.insert(self._last_reader, names.pop(names.index(product.name)))
        editor.reorder(names)
        return editor.finish()

    def _redone(self, view: View) -> View:
        if view.value not in self._again and self._is_large(view.value) and (maker := self._maker(view.value)):
            (made,) = _call(maker).results
            assert made
            result = self._editor.new_view(made, made.value)
            if maker is self._backward:
                target, call = loss_gradient.TARGET, KernelCall(self._gradients_operands())
            elif maker.target == _SOFTMAX:
                target, call = "aten.add.Tensor", KernelCall(self._softmaxs_operands(maker))
            else:
                call = replace(_call(maker), results=())
                target, call = maker.target, call if maker.target in _PRODUCTS else with_views(call, self._redone)
            again = kernel_like(maker, AGAIN[1:], target, replace(call, results=(result,)))
            self._added.append(replace(again, flops=maker.flops, phase=self._backward.phase))
            self._again[view.value] = result.value
        return view._replace(value=self._again.get(view.value, view.value))

    def _new(self, like: View, rule: Callable[[Layout], Layout], dtype: str | None = None) -> View:
        view = derived(like._replace(layout=like.layout._replace(dtype=dtype or like.layout.dtype)), rule)
        return self._editor.new_view(view, self._scores.value)

    def _softmaxs_operands(self, softmax: Operator) -> tuple[View, View]:
        """The logits less their maximum, and minus the logarithm of the sum: a row's highest log-probability."""
        logits, (scores,) = _call(softmax).args[0], _call(softmax).results
        assert scores
        highest, peak = self._new(scores, _column), self._new(scores, _column)
        self._editor.replace(
            softmax.name,
            _part(softmax, "maximum", "aten.amax.default", (logits, (1,), True), highest),
            softmax,
            _part(softmax, "peak", "aten.amax.default", (scores, (1,), True), peak),
        )
        shifted = self._editor.new_view(scores, scores.value)
        subtraction = _part(softmax, f"shifted{AGAIN}", "aten.sub.Tensor", (self._redone(logits), highest), shifted)
        self._added.append(replace(subtraction, phase=self._backward.phase))
        return shifted, peak

    def _gradients_operands(self) -> tuple[View, ...]:
        """Each row's entry of the incoming gradient is what the loss gives to a matrix of one column."""
        loss, scores = self._maker(self._incoming.value), self._scores
        assert loss
        gradient, whole, targets, _, reduction, ignored, count = _call(loss).args
        flags, classes, labels = (self._new(targets, _vector, dtype) for dtype in ("bool", "int64", "int64"))
        zeros, entries, columns = self._new(whole, _column), self._new(whole, _column), self._new(scores, _row, "int64")
        long, device = Constant("torch", "int64"), Constant("device", scores.layout.device)
        dtype, width = Constant("torch", scores.layout.dtype), Extent(self._width, Derived(scores.slot, _width_of))
        self._added += [
            _part(loss, "ignored", "aten.eq.Scalar", (targets, ignored), flags),
            _part(loss, "classes", "aten._to_copy.default", (flags,), classes, dtype=long),
            _part(loss, "labels", "aten._to_copy.default", (targets,), labels, dtype=long),
            _part(loss, "zeros", "aten.full.default", ((), 0), zeros, dtype=dtype, device=device),
            _part(loss, "entries", _LOSS_BACKWARD, (gradient, zeros, classes, None, reduction, 1, count), entries),
            _part(self._backward, "columns", "aten.arange.default", (width,), columns, dtype=long, device=device),
        ]
        by_row = (View(v.value, scores.layout._replace(dtype=v.layout.dtype), scores.slot) for v in (entries, labels))
        return self._redone(scores), *(derived(view, _column) for view in by_row), columns


def _call(operator: Operator) -> KernelCall:
    assert isinstance(operator.call, KernelCall)
    return operator.call


def _is_pointwise(operator: Operator) -> bool:
    dimensions = cuttable(operator)
    return bool(dimensions and dimensions.kind is Kind.POINTWISE and not operator.writes and len(operator.makes) == 1)


def _part(old: Operator, name: str, target: str, args: tuple[Any, ...], result: View, **options: Any) -> Operator:
    return kernel_like(old, name, target, with_own_shape(target, KernelCall(args, (*options.items(),), (result,))))


def _vector(layout: Layout) -> Layout:
    return layout._replace(stride=(1,), offset=0)


def _column(layout: Layout) -> Layout:
    return layout._replace(shape=(layout.shape[0], 1), stride=(1, 1), offset=0)


def _row(layout: Layout) -> Layout:
    return layout._replace(shape=layout.shape[1:], stride=(1,), offset=0)


def _width_of(layout: Layout) -> int:
    return layout.shape[1]
