"""Time, memory and work by module, and by call of a module that is called more than once.

A module's row includes the modules that are named under it. A call's row includes its backward operators.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from lowtide.analysis.profile.operators import Row, operator_type, share, time_s
from lowtide.core.costs import Costs
from lowtide.core.graph import Graph, Phase
from lowtide.core.simulate import eager_blocks

STEP = "(step)"
_CALL_NUMBER = re.compile(r"@\d+(?=\.|$)")


def module_path(call: str) -> str:
    """`Operator.module` without the numbers of the calls: `block@2.relu@3` is `block.relu`."""
    return _CALL_NUMBER.sub("", call)


def module_rows(graph: Graph, costs: Costs, selected: Sequence[int]) -> tuple[list[Row], list[Row]]:
    """A row for each module, parents first and otherwise in order of first use; and one for each repeated call."""
    calls: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    updates: dict[str, list[int]] = defaultdict(list)
    for index, operator in enumerate(graph.operators):
        for call in _enclosing(operator.module):
            made = calls[module_path(call)]
            (updates[call] if operator.phase is Phase.UPDATE else made[call]).append(index)
    first_use = {path: at for at, path in enumerate(calls)}
    sums = _Sums(graph, costs, frozenset(selected))
    by_module, by_call = [], []
    for path in sorted(calls, key=lambda path: [first_use[outer] for outer in _enclosing(path)]):
        found = list(calls[path].values())
        if row := sums.row(path, [*found, updates[path]]):
            by_module.append({"module": path or STEP, "calls": len(found), **row})
        for number, members in enumerate(found if len(found) > 1 else (), 1):
            if row := sums.row(path, [members]):
                by_call.append({"module": path, "call": number, **row})
    return by_module, by_call


def _enclosing(name: str) -> Iterator[str]:
    """The step, then each module or call down to this one."""
    parts = name.split(".") if name else []
    return (".".join(parts[:depth]) for depth in range(len(parts) + 1))


@dataclass(frozen=True)
class _Sums:
    graph: Graph
    costs: Costs
    selected: frozenset[int]

    @cached_property
    def total_s(self) -> float:
        return time_s(self.costs, self.selected)

    @cached_property
    def paths(self) -> list[str]:
        return [module_path(operator.module) for operator in self.graph.operators]

    @cached_property
    def types(self) -> list[str]:
        return [operator_type(operator) for operator in self.graph.operators]

    @cached_property
    def last_held(self) -> dict[int, int]:
        """For the first value of each storage, the last operator during which eager holds it."""
        return {block.values[0][1]: block.last for block in eager_blocks(self.graph, self.costs) if block.values}

    def row(self, path: str, calls: Sequence[Sequence[int]]) -> Row | None:
        members = [index for call in calls for index in call if index in self.selected]
        if not members:
            return None
        operators = self.graph.operators
        all_s = time_s(self.costs, members)
        phases = {phase: [index for index in members if operators[index].phase is phase] for phase in Phase}
        return {
            "time_s": all_s,
            "share": share(all_s, self.total_s),
            "own_s": time_s(self.costs, (index for index in members if self.paths[index] == path)),
            **{f"{phase}_s": time_s(self.costs, found) for phase, found in phases.items()},
            "allocated_bytes": sum(self.graph.sizes_bytes[v] for index in members for v in operators[index].makes),
            "kept_bytes": sum(map(self.kept_bytes, calls)),
            "flops": sum(operators[index].flops for index in members),
            "moved_bytes": sum(operators[index].moved_bytes for index in members),
            "operators": dict(Counter(self.types[index] for index in members).most_common()),
        }

    def kept_bytes(self, call: Sequence[int]) -> int:
        """What the call's forward allocated, and eager still holds once it has returned."""
        forward = [index for index in call if self.graph.operators[index].phase is Phase.FORWARD]
        made = (value for index in forward if index in self.selected for value in self.graph.operators[index].makes)
        return sum(self.graph.sizes_bytes[value] for value in made if self.last_held.get(value, -1) > forward[-1])
