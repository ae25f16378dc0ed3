"""A step against the clock: when each of its instructions runs, and what holds memory meanwhile.

Moments are numbered as in `core.simulate`, and moment m is at position m + 1 of every array over moments.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph, Role
from lowtide.core.plan import Action, Instruction, Plan
from lowtide.core.simulate import Block, added_s, blocks, eager_blocks, run_instructions

KINDS = ("weights", "optimizer state", "inputs", "activations", "gradients", "workspace")
_KIND_OF = {
    Role.PARAMETER: 0,
    Role.BUFFER: 0,
    Role.OPTIMIZER_STATE: 1,
    Role.INPUT: 2,
    Role.ACTIVATION: 3,
    Role.GRADIENT: 4,
}
WORKSPACE = KINDS.index("workspace")
RECOMPUTED, TRANSFER = "recomputed", "transfer"


class Piece(NamedTuple):
    """A block for as long as it holds one kind. A gradient written over an activation starts a new piece."""

    first: int
    last: int
    kind: int
    value: int | None
    """The first that it holds; None for a workspace."""
    block: Block


@dataclass(frozen=True, eq=False)
class Timeline:
    instructions: Sequence[Instruction]
    activities: list[str]
    """What each instruction does: its operator's phase, `RECOMPUTED` or `TRANSFER`."""
    edges_s: NDArray[np.float64]
    """When each instruction starts, and then when the last one ends."""
    pieces: list[Piece]
    live_bytes: NDArray[np.int64]
    """By kind and moment."""
    faults_s: NDArray[np.float64]
    """The part of each instruction's time that goes to faulting released arena pages back in."""

    @property
    def peak_moment(self) -> int:
        return int(self.live_bytes.sum(axis=0).argmax()) - 1


def eager_timeline(graph: Graph, costs: Costs) -> Timeline:
    return _timeline(graph, costs, run_instructions(costs, range(len(graph.operators))), eager_blocks(graph, costs))


def plan_timeline(graph: Graph, costs: Costs, plan: Plan) -> Timeline:
    """It ends at `plan.time_s`. What that holds beyond the instructions' own costs is shared out by bytes faulted."""
    found = blocks(graph, plan.instructions)
    timeline = _timeline(graph, costs, plan.instructions, found)
    if not any(each.release_to is not None or each.holes for each in plan.instructions):
        return timeline
    faulted_bytes = _faulted_bytes(plan.instructions, found)
    faults_s = max(0.0, plan.time_s - timeline.edges_s[-1]) * faulted_bytes / max(1, faulted_bytes.sum())
    return replace(timeline, edges_s=timeline.edges_s + np.cumsum([0.0, *faults_s]), faults_s=faults_s)


def offset_of(block: Block, instructions: Sequence[Instruction]) -> int | None:
    """None outside the arena."""
    if block.first < 0:
        return None
    instruction = instructions[block.first]
    return instruction.offsets[block.slot] if block.values else instruction.workspace_offset


def _faulted_bytes(instructions: Sequence[Instruction], found: list[Block]) -> NDArray[np.int64]:
    """At each instruction of any call after the first. A hole is charged where it is made. O(instructions + blocks)."""
    tops = [0] * len(instructions)
    for block in found:
        if block.size_bytes and (offset := offset_of(block, instructions)) is not None:
            tops[block.first] = max(tops[block.first], offset + block.size_bytes)
    faulted_bytes, resident = np.zeros(len(instructions), np.int64), 0
    for moment in 2 * list(range(len(instructions))):
        instruction = instructions[moment]
        kept = resident if instruction.release_to is None else min(resident, instruction.release_to)
        resident = max(kept, tops[moment])
        faulted_bytes[moment] = resident - kept + sum(stop - start for start, stop in instruction.holes)
    return faulted_bytes


def _timeline(graph: Graph, costs: Costs, instructions: Sequence[Instruction], found: list[Block]) -> Timeline:
    times_s, activities, ran = added_s(graph, costs, instructions), [], set()
    for moment, instruction in enumerate(instructions):
        if instruction.action is not Action.RUN:
            activities.append(TRANSFER)
        elif instruction.index in ran:
            activities.append(RECOMPUTED)
        else:
            activities.append(graph.operators[instruction.index].phase.value)
            times_s[moment] += costs.operators[instruction.index].time_s
            ran.add(instruction.index)
    pieces = _pieces(graph, found)
    spans = [(piece.kind, piece.first, piece.last, piece.block.size_bytes) for piece in pieces]
    kinds, firsts, lasts, sizes_bytes = np.array(spans, np.int64).reshape(-1, 4).T
    change = np.zeros((len(KINDS), len(instructions) + 3), np.int64)
    np.add.at(change, (kinds, firsts + 1), sizes_bytes)
    np.subtract.at(change, (kinds, lasts + 2), sizes_bytes)
    edges_s, live_bytes = np.cumsum([0.0, *times_s]), change.cumsum(axis=1)[:, :-1]
    return Timeline(instructions, activities, edges_s, pieces, live_bytes, np.zeros(len(instructions)))


def _pieces(graph: Graph, found: list[Block]) -> list[Piece]:
    kinds = [_KIND_OF[graph.storages[storage].role] for storage in graph.values]
    pieces = []
    for block in (block for block in found if block.size_bytes):
        if not block.values:
            pieces.append(Piece(block.first, block.last, WORKSPACE, None, block))
            continue
        first, held = block.values[0]
        for since, value in block.values[1:]:
            if kinds[value] != kinds[held]:
                pieces.append(Piece(first, since - 1, kinds[held], held, block))
                first, held = since, value
        pieces.append(Piece(first, block.last, kinds[held], held, block))
    return pieces
