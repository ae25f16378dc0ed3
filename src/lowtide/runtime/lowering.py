"""Lowers a checked plan to a table: which variable holds what, what to wait for, and where to allocate.

No instruction comes before the Python has issued its operator, and none that commits comes before the Python's end.
Only the few instructions that need Python get an object.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from lowtide.capture.segment import COUNTED_BYTES
from lowtide.core.graph import WAIT, Operator
from lowtide.core.structure import COMMITS, FETCH, LARGE_WRITE, NONE, READS, RUN, ArrayPlan, among, expanded, starts_of
from lowtide.planning.flat import FlatGraph
from lowtide.runtime import table as to
from lowtide.runtime.scripts import scripts_of
from lowtide.runtime.templates import Template
from lowtide.runtime.transfers import Chores, add_transfers
from lowtide.solve.homes.choices import LOOKUP
from lowtide.solve.quick.lifetimes import lifetimes

TemplateOf = Callable[[Operator, bool], tuple[Template, list[str]]]


def lower(graph: FlatGraph, plan: ArrayPlan, template_of: TemplateOf) -> to.Table:
    return _Lowerer(graph, plan, template_of).table()


class _Lowerer:
    """Its arrays are by run: an instruction that runs an operator."""

    def __init__(self, graph: FlatGraph, plan: ArrayPlan, template_of: TemplateOf) -> None:
        structure, schedule = graph.structure, plan.schedule
        self._graph, self._plan, self._count = graph, plan, len(schedule.actions)
        self._lives = lives = lifetimes(structure, schedule)
        self._moments = np.flatnonzero(schedule.actions == RUN).astype(np.int32)
        self._indices = schedule.indices[self._moments]
        self._kinds, self._flags = graph.kinds[self._indices], structure.flags[self._indices]
        self._positions = graph.positions[self._indices]

        self._storages, is_held = structure.storages[lives.values], graph.is_held
        self._is_held = is_held[self._storages]
        self._is_in_place = self._is_held & ~among(list(graph.away), len(is_held))[self._storages]
        self._variables = np.where(self._is_in_place, self._storages, len(is_held) + lives.blocks).astype(np.int32)
        self._overwrites = structure.overwrites[self._indices] != NONE
        firsts = lives.copy_starts[self._moments[self._overwrites]]
        self._overwrites[self._overwrites.copy()] = lives.blocks[firsts] != firsts

        variants, chosen = np.unique(2 * self._kinds + self._overwrites, return_inverse=True)
        found = [template_of(graph.examples[each // 2], bool(each % 2)) for each in variants.tolist()]
        self._templates = list({id(template): template for template, _ in found}.values())
        places = {id(template): at for at, template in enumerate(self._templates)}
        fused = np.array([bool(names) for _, names in found], np.bool_)[chosen]
        self._other_positions = {
            int(self._moments[run]): [graph.positions_by_name[name] for name in found[chosen[run]][1]]
            for run in np.flatnonzero(fused)
        }
        self._choices = np.array([places[id(template)] for template, _ in found], np.int32)[chosen]
        self._before: Chores = defaultdict(list)
        self._after: Chores = defaultdict(list)
        self._specials = defaultdict[int, dict[str, Any]](dict)

    def table(self) -> to.Table:
        graph, plan, lives, moments = self._graph, self._plan, self._lives, self._moments
        self._release_pages()
        rows = np.zeros((self._count + 1, 6), np.int32)
        rows[moments, to.NEEDS] = self._needs()
        for moment, others in self._other_positions.items():
            rows[moment, to.NEEDS] = max(rows[moment, to.NEEDS], *others)
        if len(moments) < self._count:
            add_transfers(graph, plan, lives, self._variables, self._before, self._after)
            self._time_fetches(rows)
        self._switch()
        self._give_up_unplaced()
        self._note_writes()
        self._note_others()
        self._note_lookups()
        specials = {
            at: to.Special(
                tuple(self._before.get(at, ())), tuple(self._after.get(at, ())), **self._specials.get(at, {})
            )
            for at in {*self._before, *self._after, *self._specials}
        }
        is_measured = np.array([cost.measured for cost in graph.costs], np.bool_)[self._kinds]
        conforms = self._by_moment(
            (~is_measured | self._of_templates(lambda each: each.is_foreign)) & ~self._overwrites, False
        )
        rows[moments, to.MODE] = self._of_templates(lambda each: each.is_plain) * np.where(
            conforms[moments], to.CONFORMED, to.NATIVE
        )
        rows[list(specials), to.MODE] = to.IN_PYTHON
        scripts, rows[:-1, to.SCRIPT], sized = scripts_of(graph, plan, lives, self._by_moment(self._overwrites, False))
        lists = []
        for column, (owners, variables) in (
            (to.OPERANDS, self._operands()),
            (to.RESULTS, self._results()),
            (to.FREES, self._frees()),
        ):
            rows[:, column] = starts_of(np.bincount(owners, minlength=self._count))
            lists.append(variables[np.argsort(owners, kind="stable")])
        taken = np.flatnonzero(among(lists[0][lists[0] < len(graph.numbers)], len(graph.numbers)))
        lasting = lives.latest[graph.structure.is_output]
        lasting = lasting[~self._is_held[lasting]]
        arena_bytes, carried_bytes = self._arena_bytes()
        return to.Table(
            rows=rows,
            operands=lists[0],
            results=lists[1],
            frees=lists[2],
            scripts=scripts,
            sized=sized,
            templates=self._templates,
            choices=self._by_moment(self._choices, NONE),
            positions=self._by_moment(self._positions, 0),
            conforms=conforms,
            other_positions=self._other_positions,
            specials=specials,
            variable_count=len(graph.sizes_bytes) + len(lives.values),
            taken=dict(zip(graph.numbers[taken].tolist(), taken.tolist(), strict=True)),
            outputs=dict(
                zip(graph.numbers[self._storages[lasting]].tolist(), self._variables[lasting].tolist(), strict=True)
            ),
            arena_bytes=arena_bytes,
            carried_bytes=carried_bytes,
        )

    def _by_moment(self, column: np.ndarray, otherwise: int) -> np.ndarray:
        found = np.full(self._count, otherwise, column.dtype)
        found[self._moments] = column
        return found

    def _of_templates(self, fact: Callable[[Template], Any]) -> np.ndarray:
        return np.array([bool(fact(each)) for each in self._templates], np.bool_)[self._choices]

    def _needs(self) -> np.ndarray:
        """A large write comes as late as the Python's next read allows."""
        is_read, commits = self._flags & READS > 0, np.flatnonzero(self._flags & COMMITS)
        latest = np.append(np.sort(self._positions[is_read]), to.END)[np.cumsum(is_read) - is_read]
        needs = np.where(self._flags & LARGE_WRITE, np.maximum(latest, self._positions), self._positions)
        if len(commits):
            needs[commits[0]] = to.END
            self._before[int(self._moments[commits[0]])].append(to.Commit())
        return needs

    def _time_fetches(self, rows: np.ndarray) -> None:
        """One from home waits for the node that needs it, unless the Python waits for a read before that."""
        lives, count = self._lives, self._count
        if not self._graph.away:
            return
        positions, first_read = np.append(self._by_moment(self._positions, 0), 0), np.full(len(lives.values), count)
        np.minimum.at(first_read, lives.read_copies, np.repeat(np.arange(count), np.diff(lives.read_starts)))
        reads = np.append(self._moments[self._flags & READS > 0], count)
        fetched = np.flatnonzero(self._is_held & (np.append(self._plan.schedule.actions, RUN)[lives.born] == FETCH))
        next_reads = reads[np.searchsorted(reads, lives.born[fetched])]
        limits = np.where(next_reads < count, positions[next_reads], to.END)
        rows[lives.born[fetched], to.NEEDS] = np.minimum(positions[first_read[fetched]], limits)

    def _operands(self) -> tuple[np.ndarray, np.ndarray]:
        """As with the next two: an instruction and a variable for each."""
        graph, lives = self._graph, self._lives
        runs, places = expanded(graph.operand_starts, self._indices)
        moments, overwriting = self._moments[runs], self._moments[self._overwrites]
        copies = np.append(
            lives.read_copies[lives.read_starts[moments] + graph.operands[places]], lives.copy_starts[overwriting]
        )
        return np.append(moments, overwriting), self._variables[copies]

    def _results(self) -> tuple[np.ndarray, np.ndarray]:
        lives, actions = self._lives, np.append(self._plan.schedule.actions, FETCH)
        is_made = (actions[lives.born] == RUN) & (self._graph.structure.sources[lives.values] == NONE)
        return lives.born[is_made], self._variables[is_made]

    def _frees(self) -> tuple[np.ndarray, np.ndarray]:
        heads = self._lives.heads
        heads = heads[
            ~self._is_in_place[heads] & (self._lives.last[heads] < self._count) & (self._lives.last[heads] >= 0)
        ]
        return self._lives.last[heads], self._variables[heads]

    def _arena_bytes(self) -> tuple[int, int]:
        """The most, and what is resident at the end."""
        plan, tops = self._plan, np.zeros(self._count + 1, np.int64)
        placed = plan.offsets != NONE
        np.maximum.at(tops, self._lives.born[placed], (plan.offsets + self._graph.sizes_bytes[self._storages])[placed])
        tops[:-1] = np.maximum(
            tops[:-1], (plan.workspace_offsets + plan.schedule.workspaces_bytes) * (plan.workspace_offsets != NONE)
        )
        resident_bytes = start = 0
        for moment in np.flatnonzero(plan.releases != NONE).tolist():
            resident_bytes, start = min(tops[start:moment].max(initial=resident_bytes), plan.releases[moment]), moment
        return int(tops.max()), int(tops[start:].max(initial=resident_bytes))

    def _release_pages(self) -> None:
        for moment in np.flatnonzero(self._plan.releases != NONE).tolist():
            self._before[moment].append(to.ReleasePages(int(self._plan.releases[moment])))
        for moment, holes in self._plan.holes.items():
            self._before[moment] += [to.ReleasePages(*hole) for hole in holes]

    def _switch(self) -> None:
        present: Any = ()
        if any(each.switches for each in self._templates):
            for moment, choice in zip(self._moments.tolist(), self._choices.tolist(), strict=True):
                if (wanted := self._templates[choice].switches) not in (None, present):
                    self._before[moment].append(to.Switch(present := wanted))

    def _give_up(self, moment: int, offset: int, skipped_bytes: int, size_bytes: int) -> None:
        """The plan has left these bytes for what will take its memory from the system."""
        if offset != NONE and size_bytes - skipped_bytes >= COUNTED_BYTES:
            self._before[moment].append(to.ReleasePages(int(offset + skipped_bytes), int(offset + size_bytes)))

    def _give_up_unplaced(self) -> None:
        graph, plan, lives = self._graph, self._plan, self._lives
        is_large = self._of_templates(lambda each: each.is_kernel) & (
            plan.schedule.workspaces_bytes[self._moments] >= COUNTED_BYTES
        )
        for moment, kind in zip(self._moments[is_large].tolist(), self._kinds[is_large].tolist(), strict=True):
            if (cost := graph.costs[kind]).measured:
                self._give_up(
                    moment, plan.workspace_offsets[moment], cost.placed_bytes, plan.schedule.workspaces_bytes[moment]
                )
        for moment in self._moments[
            (self._flags & READS > 0) & (np.diff(lives.copy_starts)[self._moments] > 0)
        ].tolist():
            room = lives.copy_starts[moment]
            self._give_up(moment, plan.offsets[room], 0, graph.sizes_bytes[self._storages[room]])

    def _note_writes(self) -> None:
        """Those to tensors from outside that do not commit."""
        graph, lives = self._graph, self._lives
        is_harmless = self._by_moment(
            (self._flags & COMMITS == 0) & self._of_templates(lambda each: each.is_kernel), False
        )
        written = defaultdict[int, set[int]](set)
        for copy in np.flatnonzero(self._is_held & np.append(is_harmless, False)[lives.born]).tolist():
            written[int(lives.born[copy])].add(graph.structure.sources[lives.values[copy]])
        firsts: dict[int, int] = {}
        for moment, values in written.items():
            position = int(graph.positions[self._plan.schedule.indices[moment]])
            if (first := firsts.setdefault(position, moment)) != moment and to.Commit() not in self._before[first]:
                self._before[first].append(to.Commit())  # no other plan could skip half of a node
            index = self._plan.schedule.indices[moment]
            places = graph.operands[graph.operand_starts[index] : graph.operand_starts[index + 1]]
            read = graph.structure.reads[graph.structure.read_starts[index] + places].tolist()
            self._specials[moment]["unless_done"] = tuple(at for at, value in enumerate(read) if value in values)

    def _note_lookups(self) -> None:
        """A table that takes no bytes is streamed."""
        graph = self._graph
        for run in np.flatnonzero(self._of_templates(lambda each: each.target == LOOKUP)).tolist():
            table = graph.structure.reads[graph.structure.read_starts[self._indices[run]]]
            if not graph.sizes_bytes[graph.structure.storages[table]]:
                self._specials[int(self._moments[run])]["streams"] = True

    def _note_others(self) -> None:
        graph, plan, structure = self._graph, self._plan, self._graph.structure
        # Running statistics that the step has made, as an instance norm's, must be written again too.
        has_shortcut = np.array(
            [c.shortcut_s is not None and not e.writes for c, e in zip(graph.costs, graph.examples, strict=True)],
            np.bool_,
        )
        is_norm, ran = has_shortcut[self._kinds] & (np.bincount(self._indices)[self._indices] > 1), set()
        is_other = self._of_templates(lambda each: not each.is_kernel) & (self._flags & READS == 0)
        for run in np.flatnonzero(is_norm | is_other).tolist():
            moment, index, template = (
                int(self._moments[run]),
                int(self._indices[run]),
                self._templates[self._choices[run]],
            )
            if is_norm[run]:
                self._specials[moment]["norm"] = to.Norm.REUSES if index in ran else to.Norm.KEEPS
                ran.add(index)
            elif template.members:
                start = max(0, int(plan.workspace_offsets[moment]))
                self._specials[moment]["workspace"] = start, start + int(plan.schedule.workspaces_bytes[moment])
            elif template.target == WAIT:  # an earlier segment may have started it
                started = structure.producers[structure.reads[structure.read_starts[index]]]
                self._specials[moment]["started_at"] = 0 if started == NONE else int(graph.positions[started])
            elif index in graph.released:
                self._specials[moment]["release"] = to.AwaitRelease(graph.released[index])
