"""A graph at other sequence lengths, from one length alone and with none of the model's Python. It is an estimate.

A storage has an *axis* wherever one of its strides runs along the sequence: attention's scores have two. Axes start at
the inputs. They pass through an operator by the labels of `ir.dimensions`, or else to a dimension of the same size.
The graph that results has no arguments for its new sizes, so it can be studied and not run. O(views).
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from lowtide.core.graph import Graph, Operator, Phase, Role
from lowtide.ir.calls import KernelCall, Layout, View, views, with_views
from lowtide.ir.dimensions import dimensions_of

Steps = tuple[int, ...]
"""For each axis within one dimension, how many of that dimension's elements it steps over."""


class Stretch:
    def __init__(self, graph: Graph, rows: int, length: int) -> None:
        """The graph is for a batch of this many sequences of this length."""
        self._graph, self._axes = graph, dict[int, set[int]]()
        """By storage, the stride of each axis in bytes."""
        self._by_size: dict[int, Steps] = {n * (length + shift): (1,) for n in (1, rows) for shift in (-1, 0, 1)}
        used = (view for operator in graph.operators for view in views(operator.call))
        self._fixed = {view.layout.shape for view in used if self._role(view) is Role.PARAMETER}
        self._fixed |= {shape[::-1] for shape in self._fixed}
        self._fixed_sizes = {size for shape in self._fixed for size in shape}
        self._by_shape: dict[tuple[int, ...], list[Steps]] = {}
        self._steps = [self._follow(operator) for operator in graph.operators]

    @cached_property
    def powers(self) -> list[int]:
        """By storage, the power of the length that its size follows."""
        return [len(self._axes.get(at, ())) for at in range(len(self._graph.storages))]

    def by(self, factor: int) -> Graph:
        graph = self._graph
        pairs = zip(graph.storages, self.powers, strict=True)
        storages = tuple(replace(each, size_bytes=each.size_bytes * factor**power) for each, power in pairs)
        operators = []
        for operator, steps in zip(graph.operators, self._steps, strict=True):
            if steps:
                assert operator.call
                own = iter(steps)
                call = with_views(operator.call, lambda view, own=own: self._view(view, next(own), factor))  # type: ignore[misc]
                growth = factor ** max(sum(map(len, each)) for each in steps)
                flops, moved_bytes = operator.flops * growth, operator.moved_bytes * growth
                operator = replace(operator, call=call, flops=flops, moved_bytes=moved_bytes)
            if operator.overwrites is not None:
                sizes = {storages[graph.values[value]].size_bytes for value in (operator.overwrites, *operator.makes)}
                operator = operator if len(sizes) == 1 else replace(operator, overwrites=None)
            operators.append(operator)
        return replace(graph, storages=storages, operators=tuple(operators))

    def _role(self, view: View) -> Role:
        return self._graph.storages[self._graph.values[view.value]].role

    def _view(self, view: View, steps: Sequence[Steps], factor: int) -> View:
        layout, axes = view.layout, self._axes.get(self._graph.values[view.value], ())
        shape = tuple(size * factor ** len(own) for size, own in zip(layout.shape, steps, strict=True))
        stride = tuple(n * factor ** sum(axis < n * layout.item_bytes for axis in axes) for n in layout.stride)
        return view._replace(layout=layout._replace(shape=shape, stride=stride))

    def _follow(self, operator: Operator) -> list[list[Steps]]:
        """By view and dimension."""
        if not isinstance(call := operator.call, KernelCall):
            return []
        used, made = list(views(call)), sum(map(bool, call.results))
        operands = used[: len(used) - made]
        found = list(map(self._of_operand, operands))
        dimensions = dimensions_of(operator.target, call) if operands else None
        labels = dimensions.labels if dimensions else [(None,) * len(view.layout.shape) for view in used]
        by_label: dict[int | None, Steps] = {}
        for own, steps in zip(labels, found, strict=False):
            by_label |= {
                label: each for label, each in zip(own, steps, strict=True) if len(each) > len(by_label.get(label, ()))
            }
        for at, (view, own) in enumerate(zip(used, labels, strict=True)):
            rest = found[at] if at < len(operands) else self._by_sizes(operator, view.layout, operands, found)
            triples = zip(own, view.layout.shape, rest, strict=True)
            steps = [each if label is None or size == 1 else by_label.get(label, ()) for label, size, each in triples]
            found[at : at + 1] = [steps]
            if at >= len(operands):
                self._note(view, steps)
        return found

    def _of_operand(self, view: View) -> list[Steps]:
        layout, storage = view.layout, self._graph.values[view.value]
        if storage not in self._axes and self._role(view) in (Role.INPUT, Role.ACTIVATION):
            self._note(view, self._of_source(layout))
        axes, strides = sorted(self._axes.get(storage, ())), [n * layout.item_bytes for n in layout.stride]
        found = [
            tuple(axis // stride for axis in axes if stride <= axis < stride * size)
            for size, stride in zip(layout.shape, strides, strict=True)
        ]
        self._by_size |= {size: steps for size, steps in zip(layout.shape, found, strict=True) if steps}
        self._by_shape[layout.shape] = found
        return found

    def _of_source(self, layout: Layout) -> list[Steps]:
        """For an input, or what a factory makes. A size that a weight has too is taken as the sequence only once."""
        if len(layout.shape) > 2 and layout.shape in self._by_shape:
            return self._by_shape[layout.shape]
        found: list[Steps] = []
        for size in layout.shape:
            is_fixed = size < 2 or (size in self._fixed_sizes and any(found))
            is_weight = layout.is_floating and len(layout.shape) > 1 and layout.shape in self._fixed
            found.append(() if is_fixed or is_weight else self._by_size.get(size, ()))
        return found

    def _by_sizes(
        self, operator: Operator, result: Layout, operands: Sequence[View], known: Sequence[Sequence[Steps]]
    ) -> list[Steps]:
        """Each dimension is like the operands' of about its size; of several, like one in the same place."""
        shapes = [view.layout.shape for view in operands]
        if result.shape in shapes:
            return max((list(known[at]) for at, each in enumerate(shapes) if each == result.shape), key=any)
        if operator.phase is Phase.BACKWARD and result.shape in self._fixed:
            return [()] * len(result.shape)
        dims = [
            (dim, *pair)
            for shape, own in zip(shapes, known, strict=False)
            for dim, pair in enumerate(zip(shape, own, strict=True))
        ]
        found = []
        for at, (size, otherwise) in enumerate(zip(result.shape, self._of_source(result), strict=True)):
            alike = [
                (-abs(n - size), dim == at, bool(steps) == (dim == at), steps)
                for dim, n, steps in dims
                if abs(n - size) <= 1
            ]
            found.append(() if size < 2 else max(alike)[-1] if alike else otherwise)
        return found

    def _note(self, view: View, steps: Sequence[Steps]) -> None:
        pairs = zip(view.layout.stride, steps, strict=True)
        axes = {stride * step * view.layout.item_bytes for stride, own in pairs for step in own if stride}
        self._axes[self._graph.values[view.value]] = axes
