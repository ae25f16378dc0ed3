"""A peak that no plan can go below, whatever it recomputes or spills, and the reason for it. O(reads)."""

from dataclasses import dataclass

from lowtide.core.budget import format_bytes
from lowtide.core.costs import Costs
from lowtide.core.graph import Graph, Operator


@dataclass(frozen=True)
class Floor:
    size_bytes: int
    reason: str
    operator: Operator | None = None
    """The one that sets it, if one does."""
    state_bytes: int = 0
    """What cannot leave meanwhile."""


def peak_floor(graph: Graph, costs: Costs, spill: bool) -> Floor:
    """The most of: what exists before the step, what exists after it, and any one operator beside what cannot leave.

    Where state has homes, the rest of it stays.
    """
    sizes = graph.sizes_bytes
    lasting = graph.held_storages & {graph.values[value] for value in graph.outputs}
    at_home, spill = set(graph.homes.storages), spill and not graph.homes.storages
    pinned = {storage for storage in lasting - at_home if not (spill and graph.storages[storage].spillable)}
    pinned_bytes = sum(graph.storages[storage].size_bytes for storage in pinned)
    ends = graph.initial, set(graph.outputs)
    whole_bytes = max(sum(sizes[value] for value in values if graph.values[value] not in at_home) for values in ends)
    needs = [
        cost.workspace_bytes
        + sum(sizes[value] for value in operator.makes)
        + sum(sizes[v] for v in operator.reads if graph.values[v] not in pinned and v != operator.overwrites)
        for operator, cost in zip(graph.operators, costs.operators, strict=True)
    ]
    if pinned_bytes + max(needs, default=0) <= whole_bytes:
        return Floor(
            whole_bytes,
            f"the state, inputs and results alone take {format_bytes(whole_bytes)} between steps",
            None,
            whole_bytes,
        )
    operator = graph.operators[needs.index(max(needs))]
    where = f" in {operator.module}" if operator.module else ""
    beside = f", beside {format_bytes(pinned_bytes)} of state and inputs" if pinned_bytes else ""
    if max(needs) < pinned_bytes / 10:
        reason = (
            f"the state and inputs take {format_bytes(pinned_bytes)}, and an operator {format_bytes(max(needs))} more"
        )
        return Floor(pinned_bytes + max(needs), reason, None, pinned_bytes)
    name = operator.target.split(".")[1] if operator.call and "." in operator.target else operator.name
    reason = f"operator {name!r}{where} alone needs {format_bytes(max(needs))}{beside}"
    return Floor(pinned_bytes + max(needs), reason, operator, pinned_bytes)
