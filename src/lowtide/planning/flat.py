"""A graph and its plan as arrays, with what ties them to a step's calls. Every plan is run from this form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lowtide.capture.builder import Links, origin
from lowtide.core import structure as arrays
from lowtide.core.costs import Cost
from lowtide.core.graph import Graph, Operator
from lowtide.core.plan import Action, Plan
from lowtide.core.structure import NONE, ArrayPlan, Bytes, Indices, Schedule, Structure, among, flat_lists, structure_of
from lowtide.ir.calls import READ, RELEASE, KernelCall, View, views
from lowtide.planning.request import Outcome

_ACTIONS = {Action.RUN: arrays.RUN, Action.SPILL: arrays.SPILL, Action.FETCH: arrays.FETCH}


@dataclass(frozen=True)
class FlatGraph:
    structure: Structure
    sizes_bytes: Bytes
    numbers: Indices
    """By storage, as the sizes are: its number in a call, if it has one."""
    examples: Sequence[Operator]
    costs: Sequence[Cost]
    """By kind. Operators of one kind have equal calls, apart from their storages and offsets."""
    kinds: Indices
    positions: Indices
    """By operator, as the kinds are: the node that issued it."""
    operand_starts: Indices
    operands: Indices
    """For each tensor in an operator's call, its place among the reads."""
    released: Mapping[int, Sequence[int]]
    """By operator, the numbers of the storages that the Python lets go of."""
    device: str
    positions_by_name: Mapping[str, int] = field(default_factory=dict)
    """Of the operators that fused runs stand for."""
    away: frozenset[int] = frozenset()
    """The storages that are fetched from their homes."""
    bound_home: frozenset[int] = frozenset()
    """Their last values."""

    @cached_property
    def is_held(self) -> NDArray[np.bool_]:
        """By storage: whether it exists before the step."""
        return among(self.structure.storages[self.structure.producers == NONE], len(self.numbers))

    @cached_property
    def resident_bytes(self) -> int:
        lasts = among(self.structure.storages[self.structure.is_output], len(self.numbers))
        return int(self.sizes_bytes[self.is_held & lasts].sum())


def operands_of(operator: Operator) -> list[View]:
    call = operator.call
    return list(views((call.args, call.kwargs) if isinstance(call, KernelCall) else call))


def flattened(outcome: Outcome, links: Links) -> tuple[FlatGraph, ArrayPlan]:
    """Each operator is a kind of its own."""
    graph, operators, streamed = outcome.graph, outcome.graph.operators, set(outcome.graph.homes.streamed)
    places = [dict(zip(each.reads, range(len(each.reads)), strict=True)) for each in operators]
    flat = FlatGraph(
        structure_of(graph, [_waits(each, links) for each in operators]),
        np.array([each.size_bytes * (at not in streamed) for at, each in enumerate(graph.storages)], np.int64),
        np.array([links.numbers.get(at, NONE) for at in range(len(graph.storages))], np.int32),
        operators,
        outcome.costs.operators,
        np.arange(len(operators), dtype=np.int32),
        np.array(list(map(links.position, operators)), np.int32),
        *flat_lists(
            [[own[view.value] for view in operands_of(each)] for each, own in zip(operators, places, strict=True)]
        ),
        {
            at: [links.numbers[graph.values[value]] for value in each.reads]
            for at, each in enumerate(operators)
            if each.target == RELEASE
        },
        graph.device,
        links.positions,
        graph.away,
        frozenset(value for value in graph.outputs if graph.values[value] in graph.away),
    )
    return flat, as_arrays(graph, outcome.plan)


def _waits(operator: Operator, links: Links) -> int:
    name = origin(operator.name)
    writes = arrays.COMMITS * (name in links.commits) + arrays.LARGE_WRITE * (name in links.large_writes)
    return writes + arrays.READS * (operator.target == READ)


def as_arrays(graph: Graph, plan: Plan) -> ArrayPlan:
    """A value that is written in place has the offset of its block."""
    offsets, latest, rows = [NONE] * len(graph.initial), dict.fromkeys(graph.initial, NONE), []
    for each in plan.instructions:
        operator = graph.operators[each.index] if each.action is Action.RUN else None
        made = operator.makes if operator else (each.index,) * (each.action is Action.FETCH)
        own = [NONE if offset is None else offset for offset in each.offsets] or [NONE] * len(made)
        own += [latest[old] for old, _ in operator.writes] if operator else ()
        latest.update(zip(operator.results if operator else made, own, strict=True))
        offsets += own
        addresses = (NONE if offset is None else offset for offset in (each.workspace_offset, each.release_to))
        rows.append((_ACTIONS[each.action], each.index, each.overlap, each.workspace_bytes, *addresses))
    *small, workspaces_bytes, workspace_offsets, releases = np.array(rows, np.int64).reshape(-1, 6).T.copy()
    schedule = Schedule(
        small[0].astype(np.int32), small[1].astype(np.int32), small[2].astype(np.int32), workspaces_bytes
    )
    holes = {moment: each.holes for moment, each in enumerate(plan.instructions) if each.holes}
    return ArrayPlan(
        schedule,
        np.array(offsets, np.int64),
        workspace_offsets,
        releases,
        holes,
        plan.peak_bytes,
        plan.arena_peak_bytes,
    )
