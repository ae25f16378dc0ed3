"""Edits a graph by the stable ids of its operators, and keeps every index in it right.

Values and storages keep their numbers. What a pass makes of the operator `mm.7` is named `mm.7`, or `mm.7/part`.
"""

from collections.abc import Sequence
from dataclasses import replace

from lowtide.core.graph import Graph, Operator, Storage

Name = str | int


class Editor:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._storages, self._values = graph, list(graph.storages), list(graph.values)
        self._order: list[Name] = [operator.name for operator in graph.operators]
        self._replacements: dict[Name, Sequence[Operator]] = {}
        self._after: dict[Name, set[Name]] = {}

    def new_value(self, storage: Storage) -> int:
        """The first value of a storage that eager does not have."""
        self._storages.append(replace(storage, added=True))
        self._values.append(len(self._storages) - 1)
        return len(self._values) - 1

    def next_value(self, value: int) -> int:
        """Another version in the same storage."""
        self._values.append(self._values[value])
        return len(self._values) - 1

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
