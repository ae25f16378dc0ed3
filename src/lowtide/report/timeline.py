"""A step against the clock: when each of its instructions runs, and what holds memory meanwhile.

Moments are numbered as in `core.simulate`, and moment m is at position m + 1 of every array over moments.
"""

from collections.abc import Sequence
from dataclasses import dataclass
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

    @property
    def peak_moment(self) -> int:
        return int(self.live_bytes.sum(axis=0).argmax()) - 1


def eager_timeline(graph: Graph, costs: Costs) -> Timeline:
    return _timeline(graph, costs, run_instructions(costs, range(len(graph.operators))), eager_blocks(graph, costs))


def plan_timeline(graph: Graph, costs: Costs, plan: Plan) -> Timeline:
    return _timeline(graph, costs, plan.instructions, blocks(graph, plan.instructions))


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
    return Timeline(instructions, activities, np.cumsum([0.0, *times_s]), pieces, change.cumsum(axis=1)[:, :-1])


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
