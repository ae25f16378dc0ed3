"""One model's step at several batch sizes: captured, or predicted from two captures.

Sizes are nearly always linear in the batch. The live bytes at each moment of a fixed list of instructions are then
linear too, so two captures tell how far they reach. A prediction only guides the search: it proves nothing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from lowtide.core.costs import ROOFLINES, Cost, Costs, estimate
from lowtide.core.errors import InputError
from lowtide.core.graph import Graph
from lowtide.core.plan import Instruction, Plan
from lowtide.core.simulate import adopted, blocks, eager_blocks, eager_plan, live_bytes

_FIRST_LENGTH = 256
"""Shorter tensors are mostly rounding, and would give a poor line."""
_LEAST_APART, _MOST_BEYOND = 0.05, 4


@dataclass(frozen=True, eq=False)
class Batch:
    size: int
    graph: Graph
    costs: Costs

    @property
    def tiling_slowdown(self) -> float:
        return 1 + self.graph.tiling.added_time if self.graph.tiling else 1.0

    @cached_property
    def structure(self) -> str:
        """Equal where only sizes differ, so that one's instructions are valid for the other."""
        return replace(self.graph, storages=tuple(replace(s, size_bytes=0) for s in self.graph.storages)).digest

    @cached_property
    def eager(self) -> Plan:
        return eager_plan(self.graph, self.costs)

    def plan_of(self, instructions: Sequence[Instruction]) -> Plan:
        """Another batch's instructions as an unplaced plan for this one."""
        return adopted(self.graph, self.costs, self.eager, instructions)

    def live_bytes(self, instructions: Sequence[Instruction] | None) -> list[int]:
        """At each moment of these instructions; None stands for eager."""
        if instructions is None:
            return live_bytes(eager_blocks(self.graph, self.costs), len(self.graph.operators))
        return live_bytes(blocks(self.graph, self.plan_of(instructions).instructions), len(instructions))


class Batches:
    """Captures each batch size once."""

    def __init__(
        self,
        capture: Callable[[int], tuple[Graph, Costs]],
        least: int = 1,
        most: float = math.inf,
        lengths: bool = False,
    ) -> None:
        """With `lengths`, a size is a sequence's length and not a batch's."""
        self._capture, self._least, self.most, self._lengths = capture, least, most, lengths
        self._known: dict[int, Batch] = {}
        self.first = int(min(most, _FIRST_LENGTH)) if lengths else max(2, least)
        """Where a search begins: a batch of one often has other operators."""

    def __getitem__(self, size: int) -> Batch:
        if size not in self._known:
            self._known[size] = self._with_workspaces(self._growing(Batch(size, *self._capture(size))))
        return self._known[size]

    @cached_property
    def smallest(self) -> int:
        """A model that runs at `first` may still refuse a batch of one, as a batch norm in training does."""
        try:
            self[self._least]
        except _Constant:
            raise
        except InputError:
            return self.first
        return self._least

    def predicted(self, size: int) -> Batch:
        """Along the line through the two nearest captures. It is captured after all if there is no such line.

        So is a tiled batch far beyond them: tiles' sizes are rounded, and the line would magnify that.
        """
        largest = max(self._known.values(), key=lambda batch: batch.size, default=None)
        if largest and largest.graph.tiling and size > _MOST_BEYOND * largest.size:
            return self[size]
        return self._known.get(size) or self._along_line(size) or self[size]

    def reach(self, batch: Batch, instructions: Sequence[Instruction] | None, budget_bytes: float) -> int | None:
        """The largest batch at which these instructions should fit; None if the captures so far cannot tell."""
        if (other := self._nearest_alike(batch)) is None:
            return None
        slopes = (
            (here, (there - here) / (other.size - batch.size))
            for here, there in zip(batch.live_bytes(instructions), other.live_bytes(instructions), strict=True)
        )
        rooms = [(budget_bytes - here) / slope for here, slope in slopes if slope > 0]
        return batch.size + math.floor(min(rooms)) if rooms else None

    def _along_line(self, size: int) -> Batch | None:
        near = min(self._known.values(), key=lambda batch: abs(batch.size - size), default=None)
        far = self._nearest_alike(near) if near and size >= self.first else None
        return _extrapolated(near, far, size) if near and far else None

    def _with_workspaces(self, batch: Batch) -> Batch:
        """An operator that has grown too large to measure gets the workspace that smaller batches point to."""
        line = self._along_line(batch.size) if len({cost.measured for cost in batch.costs.operators}) == 2 else None
        if line is None or line.structure != batch.structure:
            return batch
        costs = (
            own if own.measured else replace(own, workspace_bytes=max(own.workspace_bytes, other.workspace_bytes))
            for own, other in zip(batch.costs.operators, line.costs.operators, strict=True)
        )
        return replace(batch, costs=replace(batch.costs, operators=tuple(costs)))

    def _nearest_alike(self, batch: Batch) -> Batch | None:
        """Not a very close one, if there is another: a line through those two would magnify their rounding."""

        def distance(other: Batch) -> tuple[bool, int]:
            apart = abs(other.size - batch.size)
            return apart < _LEAST_APART * batch.size, apart

        alike = (each for each in self._known.values() if each.size != batch.size and each.structure == batch.structure)
        return min(alike, key=distance, default=None)

    def _growing(self, batch: Batch) -> Batch:
        for other in self._known.values():
            low, high = sorted((batch.size, other.size))
            same = (other.graph.sizes_bytes, other.graph.operators) == (batch.graph.sizes_bytes, batch.graph.operators)
            if same and high >= 2 * low and self._lengths:
                raise _Constant(
                    f"the step is the same at lengths {low} and {high}, so no length is the largest. "
                    "Name a model of sequences, or give the factory a `seq_len` parameter"
                )
            if same and high >= 2 * low:
                raise _Constant(
                    f"the step is the same at batch {low} and at batch {high}, so no batch is the largest. "
                    "Give the factory a `batch_size` parameter, and size its inputs by it"
                )
        return batch


class _Constant(InputError):
    """The inputs ignore the batch size."""


def _added_s(graph: Graph) -> float:
    """The time that its tiles add. Much of it is the same at every size, so its share falls as the batch grows."""
    share = graph.tiling.added_time if graph.tiling else 0.0
    return estimate(graph).total_s * share / (1 + share)


def _extrapolated(near: Batch, far: Batch, size: int) -> Batch:
    """Times scale as the roofline does: a line through two timings would magnify their noise."""

    def along(here: int, there: int) -> int:
        if here and here * far.size**2 == there * near.size**2:  # as attention grows with the length
            return here * size**2 // near.size**2
        return max(0, here + (there - here) * (size - near.size) // (far.size - near.size))

    storages = (
        replace(here, size_bytes=along(here.size_bytes, there.size_bytes))
        for here, there in zip(near.graph.storages, far.graph.storages, strict=True)
    )
    operators = (
        replace(here, flops=along(here.flops, there.flops), moved_bytes=along(here.moved_bytes, there.moved_bytes))
        for here, there in zip(near.graph.operators, far.graph.operators, strict=True)
    )
    graph = replace(near.graph, storages=tuple(storages), operators=tuple(operators))
    if (own := near.graph.tiling) and (other := far.graph.tiling):
        added_ns = along(*(int(1e9 * _added_s(each.graph)) for each in (near, far)))
        added_time = added_ns / max(1, 1e9 * estimate(graph).total_s - added_ns)
        peak_bytes = along(own.eager_peak_bytes, other.eager_peak_bytes)
        graph = replace(graph, tiling=replace(own, eager_peak_bytes=peak_bytes, added_time=added_time))
    roofline, costs = ROOFLINES[near.costs.device], []
    for at, (here, there) in enumerate(zip(near.costs.operators, far.costs.operators, strict=True)):
        old_s, new_s = roofline.time_s(near.graph.operators[at]), roofline.time_s(graph.operators[at])
        shortcut_s = None if here.shortcut_s is None else here.shortcut_s / old_s * new_s
        workspace_bytes = along(here.workspace_bytes, there.workspace_bytes)
        costs.append(Cost(here.time_s / old_s * new_s, workspace_bytes, shortcut_s=shortcut_s))
    return Batch(size, graph, replace(near.costs, graph_digest=graph.digest, operators=tuple(costs)))
