"""A quick plan, and how it is spelt out as a graph and a plan when somebody wants to read it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lowtide.capture.paths import Place
from lowtide.core.costs import Costs
from lowtide.core.graph import ALIGNMENTS_BYTES, Cut, Graph, Narrowing, Operator, Phase, Role, Storage, Tiling
from lowtide.core.plan import Action, Instruction, Plan
from lowtide.core.structure import NONE, ONCE, ArrayPlan, Indices
from lowtide.planning.flat import FlatGraph
from lowtide.planning.quick.drafts import ROLES
from lowtide.planning.quick.windows import Tiled
from lowtide.planning.request import Outcome
from lowtide.solve.quick.lifetimes import lifetimes


@dataclass(frozen=True)
class QuickPlan:
    """It has passed the checker."""

    graph: FlatGraph
    plan: ArrayPlan
    roles: Indices
    counted: Indices
    tiled: Sequence[Tiled]
    """All three as in its `Draft`."""
    eager_ends: Indices
    eager_peak_bytes: int

    @cached_property
    def figures(self) -> Plan:
        """Without its instructions."""
        graph, plan = self.graph, self.plan
        first_s, again_s = (
            np.array([getattr(cost, name) for cost in graph.costs])[graph.kinds] for name in ("time_s", "rerun_s")
        )
        added_s = float(again_s[plan.schedule.indices].sum() - again_s.sum())
        times_s = float(first_s.sum()), float(first_s.sum()) + max(0.0, added_s)
        return Plan("", (), self.eager_peak_bytes, plan.peak_bytes, *times_s, 0, plan.arena_peak_bytes)

    def headlines(self) -> dict[str, object]:
        """The fields of its `Summary` that need no graph. On a GPU its times depend on the waits for the host."""
        plan, recomputed = self.figures, len(self.plan.schedule.indices) - len(self.graph.kinds)
        sizes = {"eager_peak_bytes": plan.eager_peak_bytes, "peak_bytes": plan.peak_bytes, "spilled_bytes": 0}
        waits = any(cost.launch_s for cost in self.graph.costs)
        times = {} if waits else {"eager_time_s": plan.eager_time_s, "time_s": plan.time_s}
        return {**sizes, **times, "arena_peak_bytes": plan.promise_bytes, "recomputed_operators": recomputed}

    def spelt_out(self, name: str, places: Sequence[Place]) -> Outcome:
        """As a graph with no calls, for people to read. `places` are by position."""
        graph = self._graph(name, places)
        costs = Costs(
            graph.digest,
            tuple(self.graph.costs[kind] for kind in self.graph.kinds.tolist()),
            device=graph.device.partition(":")[0],
        )
        plan, starts = self.plan, lifetimes(self.graph.structure, self.plan.schedule).copy_starts.tolist()
        offsets, workspaces, releases = (
            [None if each == NONE else each for each in column.tolist()]
            for column in (plan.offsets, plan.workspace_offsets, plan.releases)
        )
        is_placed, instructions = plan.arena_peak_bytes is not None, []
        for at, (index, size_bytes) in enumerate(
            zip(plan.schedule.indices.tolist(), plan.schedule.workspaces_bytes.tolist(), strict=True)
        ):
            own = tuple(offsets[starts[at] : starts[at] + len(graph.operators[index].makes) * is_placed])
            instructions.append(Instruction(Action.RUN, index, size_bytes, 0, own, workspaces[at], releases[at]))
        return Outcome(graph, costs, replace(self.figures, graph_digest=graph.digest, instructions=tuple(instructions)))

    def _graph(self, name: str, places: Sequence[Place]) -> Graph:
        flat, operators, (names, tiling) = self.graph, [], self._tiles()
        read_starts, reads, result_starts, results, overwrites, flags, homes, sources, producers, _ = (
            column.tolist() for column in flat.structure
        )
        for index, (kind, position) in enumerate(zip(flat.kinds.tolist(), flat.positions.tolist(), strict=True)):
            example, own = flat.examples[kind], results[result_starts[index] : result_starts[index + 1]]
            operator = Operator(
                names.get(kind) or f"{example.target.split('.')[1]}.{index}",
                tuple(reads[read_starts[index] : read_starts[index + 1]]),
                tuple(value for value in own if sources[value] == NONE),
                tuple((sources[value], value) for value in own if sources[value] != NONE),
                None if overwrites[index] == NONE else overwrites[index],
                once=bool(flags[index] & ONCE),
                random=example.random,
                target=example.target,
                phase=places[position].phase,
                module=places[position].module,
            )
            operators.append(operator)
        makers = {
            homes[value]: operators[at] for value, at in enumerate(producers) if at != NONE and sources[value] == NONE
        }
        storages, columns = [], (flat.sizes_bytes, self.roles, flat.numbers, self.eager_ends)
        for at, (size_bytes, role, number, end) in enumerate(
            zip(*(column.tolist() for column in columns), strict=True)
        ):
            if maker := makers.get(at):
                role = Role.GRADIENT if maker.phase is Phase.BACKWARD else Role.ACTIVATION
                storages.append(Storage(size_bytes, role, maker.module, eager_until=end, added=number == NONE))
            else:
                storages.append(Storage(size_bytes, ROLES[role]))
        outputs, unit_bytes = (
            tuple(np.flatnonzero(flat.structure.is_output).tolist()),
            ALIGNMENTS_BYTES[flat.device.partition(":")[0]],
        )
        return Graph(tuple(storages), tuple(homes), tuple(operators), outputs, unit_bytes, name, flat.device, tiling)

    def _tiles(self) -> tuple[dict[int, str], Tiling | None]:
        """The names of the windows' operators by kind, and their cuts."""
        names, cuts, narrowings, added_s = list[str](), list[Cut](), list[Narrowing](), 0.0
        tilings = [each.cut.tiled.tiling or Tiling() for each in self.tiled]
        for each, tiling in zip(self.tiled, tilings, strict=True):
            named = f"{each.window.positions.start}:{{}}".format
            names += (named(operator.name) for operator in each.cut.tiled.operators)
            cuts += (replace(cut, operators=tuple(map(named, cut.operators))) for cut in tiling.cuts)
            narrowings += (replace(part, operators=tuple(map(named, part.operators))) for part in tiling.narrowings)
            added_s += sum(cost.time_s for cost in each.cut.piece.costs) * tiling.added_time / (1 + tiling.added_time)
        if not tilings:
            return {}, None
        figures = self.eager_peak_bytes, added_s / (self.figures.eager_time_s or 1)
        tiling = Tiling(tuple(cuts), tuple(narrowings), all(each.exact for each in tilings), *figures)
        return dict(enumerate(names, len(self.graph.examples) - 1 - len(names))), tiling
