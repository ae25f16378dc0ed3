"""A plan as a person reads it: its figures, what it recomputes and spills, and what its peak consists of."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from lowtide.core.budget import format_bytes
from lowtide.core.columns import aligned
from lowtide.core.costs import Costs
from lowtide.core.graph import Graph, Role, Tiling
from lowtide.core.link import with_link
from lowtide.core.plan import Action, Plan
from lowtide.core.simulate import Block, blocks, goes_home, live_bytes, spill_store_bytes
from lowtide.core.waiting import with_waiting

_WORTH_SAYING = 0.1
_MAX_ROWS = 12
WORKSPACE = "workspace"
PARTS = {
    Role.PARAMETER: "weights",
    Role.BUFFER: "buffers",
    Role.OPTIMIZER_STATE: "optimizer state",
    Role.INPUT: "inputs",
    Role.ACTIVATION: "activations",
    Role.GRADIENT: "gradients",
}


@dataclass(frozen=True)
class Summary:
    """Sizes are simulated from the graph and its costs; `costs` says whether those were measured or estimated."""

    eager_peak_bytes: int
    peak_bytes: int
    arena_peak_bytes: int | None
    order_bound_bytes: int
    eager_time_s: float
    time_s: float
    costs: str
    recomputed_operators: int
    spilled_bytes: int
    tiled_operators: int
    fused_operators: int
    exact: bool
    cut_short: bool
    home_bytes: int
    _table: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._table


def as_json(summary: Summary) -> dict[str, Any]:
    return {each.name: getattr(summary, each.name) for each in fields(summary) if not each.name.startswith("_")}


def describe(graph: Graph, costs: Costs, plan: Plan, budget_bytes: int | None = None, has_run: bool = False) -> Summary:
    abstract = graph.alignment_bytes is None
    reruns, rerun_s, spilled = Counter[str](), dict[str, float](), Counter[str]()
    ran = set()
    for instruction in plan.instructions:
        if instruction.action is Action.SPILL and not goes_home(graph, instruction.index):
            spilled[graph.storages[graph.values[instruction.index]].name] += graph.sizes_bytes[instruction.index]
        elif instruction.action is Action.RUN:
            module = (
                str(graph.operators[instruction.index].name) if abstract else graph.operators[instruction.index].module
            )
            if instruction.index in ran:
                reruns[module] += 1
                rerun_s[module] = rerun_s.get(module, 0.0) + costs.operators[instruction.index].rerun_s
            ran.add(instruction.index)

    basis = "given by the graph" if abstract else costs.basis
    blocking_s, plan = plan.time_s, with_link(graph, costs, plan)
    busy_s, plan = plan.time_s, with_waiting(graph, costs, plan)
    lines = headline(plan, budget_bytes, abstract)
    if graph.tiling and graph.tiling.added_time > 0:
        total = (1 + plan.overhead) * (1 + graph.tiling.added_time) - 1
        lines[1] += f", and {total:.1%} with the tiles"
    if busy_s < blocking_s:
        lines += [f"Another {blocking_s - busy_s:.3g} s of gathers and reductions runs beside compute"]
    if (idle := 1 - busy_s / (plan.time_s or 1)) > _WORTH_SAYING and busy_s:
        lines += [f"The GPU waits for the host for {idle:.0%} of the step. A larger batch or static=True would help"]
    lines += [f"Simulated for {graph.name or 'the step'}: {len(graph.operators):,} operators, costs {basis}"]
    if not abstract and plan.arena_peak_bytes is None:
        lines += ["The peak counts live bytes only, since there is no arena: the allocator may reserve more"]
    if not abstract:
        lines += ["At the peak", *_rows(_peak(graph, plan))]
    tiling = graph.tiling or Tiling()
    if tiling.cuts or tiling.narrowings:
        bits = "the results keep eager's bits" if tiling.exact else "the results may round differently from eager's"
        assumed = ", if the libraries do; a run tests that first" * (
            tiling.exact and basis == "estimated" and not has_run
        )
        lines += [
            f"Tiled, for an estimated {tiling.added_time:.1%} more time: {bits}{assumed}",
            *_rows(_tiles(graph, tiling)),
        ]
    fused = sum(len(fusion.operators) for fusion in tiling.fusions)
    if fused:
        lines += [f"Fused {fused:,} operators into {len(tiling.fusions):,}: they may round differently from eager's"]
    if reruns:
        depth = _depth(rerun_s)
        counts, times_s = _grouped(reruns, depth), _grouped(rerun_s, depth)
        rows = [
            (name, f"{counts[name]:.0f} rerun{'s' * (counts[name] != 1)}", f"+{s / (costs.total_s or 1):.1%} time")
            for name, s in times_s.items()
        ]
        lines += ["Recomputed", *_rows(rows)]
    place = "disk" if graph.device == "cpu" else "pinned host memory"
    if graph.home_bytes:
        lines += [f"At home between steps, in {format_bytes(graph.home_bytes)} of {place}", *_rows(_homes(graph))]
    if spilled:
        sizes = _grouped(spilled, _depth(spilled))
        store = format_bytes(spill_store_bytes(graph, plan.instructions))
        lines += [
            f"Spilled, to {store} of {place}",
            *_rows([(name, format_bytes(size), "") for name, size in sizes.items()]),
        ]
    lines += _bounds(plan, abstract)
    promise_bytes = None if abstract else plan.promise_bytes
    sizes_bytes = plan.eager_peak_bytes, plan.peak_bytes, promise_bytes, plan.order_bound_bytes
    levers = reruns.total(), spilled.total(), sum(len(cut.operators) for cut in tiling.cuts), fused
    both_s, flags = (plan.eager_time_s, plan.time_s), (tiling.exact, plan.cut_short)
    return Summary(*sizes_bytes, *both_s, basis, *levers, *flags, graph.home_bytes, "\n".join(lines))


def _homes(graph: Graph) -> list[tuple[str, str, str]]:
    sizes, streamed = Counter[Role](), Counter[Role]()
    for totals, storages in ((sizes, graph.homes.storages), (streamed, graph.homes.streamed)):
        for at in {graph.values[value] for value in graph.outputs}.intersection(storages):
            totals[graph.storages[at].role] += graph.storages[at].size_bytes
    return [
        (PARTS[role], format_bytes(size), f"{format_bytes(streamed[role])} of it in pieces" * bool(streamed[role]))
        for role, size in sizes.most_common()
    ]


def _tiles(graph: Graph, tiling: Tiling) -> list[tuple[str, str, str]]:
    """Each cut under the module of its first operator. Layers that are cut alike share a row."""
    modules = {str(operator.name).partition("/")[0]: operator.module for operator in graph.operators}

    def place(names: Sequence[str]) -> str:
        return re.sub(r"\.\d+\b", ".*", modules.get(names[0].partition("/")[0], "")) or "(the step itself)"

    cuts = Counter[tuple[str, int]]()
    for cut in tiling.cuts:
        cuts[place(cut.operators), cut.count] += len(cut.operators)
    rows = [
        (name, f"{count} tiles", f"a chain of {total} operators starts here") for (name, count), total in cuts.items()
    ]
    rows += [
        (place(each.operators), "", f"a buffer cut to {each.width} columns")
        for each in tiling.narrowings
        if not each.renewed
    ]
    updates = dict.fromkeys((place([each.operator]), each.rows) for each in tiling.updates)
    return rows + [(name, "", f"updated {count:,} rows at a time") for name, count in updates]


def listing(graph: Graph, plan: Plan) -> str:
    """Each instruction, with the size and the arena's offset of what it makes."""
    rows, ran = list[tuple[str, ...]](), set()
    for each in plan.instructions:
        operator = graph.operators[each.index] if each.action is Action.RUN else None
        values = operator.makes if operator else (each.index,)
        offsets = each.offsets or (None,) * len(values)
        places = (
            format_bytes(graph.sizes_bytes[v]) + ("" if at is None else f" at {at:,}")
            for v, at in zip(values, offsets, strict=True)
        )
        if operator:
            rows.append(
                (
                    "rerun" if each.index in ran else "run",
                    str(operator.name),
                    operator.target,
                    operator.module,
                    ", ".join(places),
                )
            )
            ran.add(each.index)
        else:
            rows.append(
                (each.action, f"value {each.index}", "", graph.storages[graph.values[each.index]].name, *places)
            )
    return "\n".join(aligned(rows, left=(0, 1, 2, 3, 4)))


def headline(plan: Plan, budget_bytes: int | None, abstract: bool = False) -> list[str]:
    """The peak against the budget, and the time that the plan adds."""
    size = "{:,}".format if abstract else format_bytes
    budget = "" if budget_bytes is None else f" of a {size(budget_bytes)} budget"
    share = plan.promise_bytes / (plan.eager_peak_bytes or 1)
    eager_time = f"{plan.eager_time_s:.4g}" + ("" if abstract else " s")
    eager = f"{share:.1%} of eager's" if share <= 1.05 else "with room for more than eager's"
    return [
        f"Peak: {size(plan.promise_bytes)}{budget}, {eager} {size(plan.eager_peak_bytes)}",
        f"Added time: {plan.overhead:.1%} on top of {eager_time} for running each operator once",
        *["The search was cut short, so a longer timeout may find a better plan"] * plan.cut_short,
    ]


def log_plan(level: int, kind: str, name: str, why: str, plan: Plan, budget_bytes: int | None) -> None:
    if not logging.getLogger("lowtide").isEnabledFor(level):
        return
    figures = "; ".join(line[0].lower() + line[1:] for line in headline(plan, budget_bytes))
    logging.getLogger("lowtide").log(level, "%s plan for %s (%s): %s", kind, name or "the step", why, figures)


def _bounds(plan: Plan, abstract: bool) -> list[str]:
    """What is proven about other plans."""
    size, lines = "{:,}".format if abstract else format_bytes, []
    if plan.order_bound_bytes:
        lines.append(f"  Reordering alone cannot go below {size(plan.order_bound_bytes)}.")
    for solve in plan.solves:
        if solve.problem not in ("order", "address") and solve.objective > 0:
            least = (solve.bound or 0) / (plan.eager_time_s or 1)
            known = f"At least {least:.1%} must be added by {solve.bound_for}."
            lines.append(f"  {known if solve.bound else 'No lower bound is known for the added time.'}")
    return ["Could another plan do better?", *lines] if lines else []


def parts_at_peak(graph: Graph, found: Sequence[Block], count: int) -> tuple[int, dict[str, int]]:
    """The moment at which these blocks of `count` instructions peak, and their bytes by kind, the largest first."""
    live = live_bytes(found, count)
    moment, parts = live.index(max(live)) - 1, Counter[str]()
    for block in found:
        if block.first <= moment <= block.last and block.size_bytes:
            held = [value for since, value in block.values if since <= moment]
            parts[PARTS[graph.storages[graph.values[held[-1]]].role] if held else WORKSPACE] += block.size_bytes
    return moment, dict(parts.most_common())


def _peak(graph: Graph, plan: Plan) -> list[tuple[str, str, str]]:
    moment, parts = parts_at_peak(graph, blocks(graph, plan.instructions), len(plan.instructions))
    if plan.promise_bytes > plan.peak_bytes:
        parts["unused room"] = plan.promise_bytes - plan.peak_bytes
    rows = [(name, format_bytes(size), f"{size / plan.promise_bytes:.1%}") for name, size in parts.items()]
    if 0 <= moment < len(plan.instructions) and plan.instructions[moment].action is Action.RUN:
        operator = graph.operators[plan.instructions[moment].index]
        rows.append(("running", "", ", ".join(filter(None, (operator.target, operator.module, operator.phase)))))
    return rows


def _depth(by_module: Any) -> int:
    """The deepest level of module paths at which the table is still short."""
    fitting = [d for d in range(1, 9) if len({tuple(name.split(".")[:d]) for name in by_module}) <= 2 * _MAX_ROWS]
    return max(fitting, default=1)


def _grouped(by_module: Any, depth: int) -> dict[str, float]:
    totals: dict[str, float] = {}
    for name, amount in by_module.items():
        group = ".".join(name.split(".")[:depth]) or "(the step itself)"
        totals[group] = totals.get(group, 0) + amount
    return dict(sorted(totals.items(), key=lambda pair: -pair[1]))


def _rows(rows: list[tuple[str, str, str]]) -> list[str]:
    shown = rows[:_MAX_ROWS]
    lines = [f"  {line}" for line in aligned(shown, left=(0, 2))]
    return lines + [f"  and {len(rows) - len(shown)} smaller ones"] * (len(rows) > len(shown))
