"""Edits a graph by the stable ids of its operators, and keeps every index in it right.

Values and storages keep their numbers. What a pass makes of the operator `mm.7` is named `mm.7`, or `mm.7/part`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from lowtide.core.graph import Graph, Operator, Storage, allocation_bytes
from lowtide.ir.calls import KernelCall, View, views

Name = str | int


def kernel_like(old: Operator, part: str, target: str, call: KernelCall, *writes: tuple[int, int]) -> Operator:
    """A part of this operator, with its module, phase and switches."""
    assert isinstance(old.call, KernelCall)
    moved = () if "empty" in target else views(call)
    return Operator(
        f"{old.name}/{part}",
        tuple(dict.fromkeys(view.value for view in views((call.args, call.kwargs)))),
        tuple(view.value for view in call.results if view),
        writes,
        target=target,
        phase=old.phase,
        module=old.module,
        moved_bytes=sum(min(v.layout.span_bytes, math.prod(v.layout.shape) * v.layout.item_bytes) for v in moved),
        call=replace(call, switches=old.call.switches),
    )


class Editor:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._storages, self._values = graph, list(graph.storages), list(graph.values)
        self._order: list[Name] = [operator.name for operator in graph.operators]
        self._replacements: dict[Name, Sequence[Operator]] = {}
        self._after: dict[Name, set[Name]] = {}

    def new_value(self, storage: Storage, spare: int | None = None) -> int:
        """The first value of a storage that eager does not have. It takes over the number of a `spare` value."""
        self._storages.append(replace(storage, added=True))
        return self._value_in(len(self._storages) - 1, spare)

    def new_view(self, view: View, like: int, spare: int | None = None) -> View:
        """This view, of a new storage that is just large enough, and is named as that of the value `like`."""
        size_bytes = allocation_bytes(view.layout.span_bytes, self._graph.device)
        old = self._storages[self._values[like]]
        stays = self._graph.device != "cpu" and (
            view.layout.device == "cpu" or size_bytes == allocation_bytes(1, "cuda")
        )
        return view._replace(value=self.new_value(Storage(size_bytes, old.role, old.name, not stays), spare))

    def next_value(self, value: int, spare: int | None = None) -> int:
        """Another version in the same storage."""
        return self._value_in(self._values[value], spare)

    def _value_in(self, storage: int, spare: int | None) -> int:
        if spare is None:
            self._values.append(storage)
            return len(self._values) - 1
        self._values[spare] = storage
        return spare

    def replace(self, name: Name, *operators: Operator) -> None:
        """Each new operator comes after all that the old one did, and all that came after it waits for each."""
        self._replacements[name] = operators

    def run_after(self, name: Name, earlier: Name) -> None:
        self._after.setdefault(name, set()).add(earlier)

    def reorder(self, names: Sequence[Name]) -> None:
        self._order = list(names)

    def finish(self) -> Graph:
        """The edited graph, which is validated as any other is."""
        graph, old = self._graph, {operator.name: operator for operator in self._graph.operators}
        if not self._replacements and not self._after and self._order == list(old):
            return graph
        names, places, operators = list(old), dict[Name, range](), list[Operator]()
        for name in self._order:
            parts = self._replacements.get(name, (old[name],))
            earlier = {names[at] for at in old[name].after} | self._after.get(name, set())
            after = tuple(sorted(at for each in earlier for at in places[each]))
            places[name] = range(len(operators), len(operators) + len(parts))
            operators += [part if part.after == after else replace(part, after=after) for part in parts]
        storages = [
            each
            if each.eager_until in (None, -1)
            else replace(each, eager_until=places[names[each.eager_until or 0]][-1])
            for each in self._storages
        ]
        return replace(graph, storages=tuple(storages), values=tuple(self._values), operators=tuple(operators))
