"""A plan as a person reads it: its figures, what it recomputes and spills, and what its peak consists of."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

from lowtide.core.budget import format_bytes
from lowtide.core.costs import Costs
from lowtide.core.graph import Graph, Role
from lowtide.core.plan import Action, Plan
from lowtide.core.simulate import blocks, live_bytes

_MAX_ROWS = 12
_PARTS = {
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
    _table: str = field(repr=False)

    def __str__(self) -> str:
        return self._table


def as_json(summary: Summary) -> dict[str, Any]:
    return {each.name: getattr(summary, each.name) for each in fields(summary) if not each.name.startswith("_")}


def describe(graph: Graph, costs: Costs, plan: Plan, budget_bytes: int | None = None) -> Summary:
    abstract = graph.alignment_bytes is None
    reruns, rerun_s, spilled = Counter[str](), dict[str, float](), Counter[str]()
    ran = set()
    for instruction in plan.instructions:
        if instruction.action is Action.SPILL:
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
    lines = [f"Plan for {graph.name or 'the step'}: {len(graph.operators):,} operators; simulated, costs {basis}"]
    lines += _rows(_figures(plan, abstract))
    if not abstract:
        lines += ["At the peak", *_rows(_peak(graph, plan))]
    if reruns:
        depth = _depth(rerun_s)
        counts, times_s = _grouped(reruns, depth), _grouped(rerun_s, depth)
        rows = [(name, f"{counts[name]:.0f}x", f"+{s / (costs.total_s or 1):.1%} time") for name, s in times_s.items()]
        lines += ["Recomputed", *_rows(rows)]
    if spilled:
        sizes = _grouped(spilled, _depth(spilled))
        lines += ["Spilled", *_rows([(name, format_bytes(size), "") for name, size in sizes.items()])]
    gaps = [(s.problem, s.method, "" if s.gap is None else f"gap {s.gap:.2%} among {s.bound_for}") for s in plan.solves]
    lines += ["Solved by", *_rows(gaps)] if gaps else []
    promise_bytes = None if abstract else plan.promise_bytes
    sizes_bytes = plan.eager_peak_bytes, plan.peak_bytes, promise_bytes, plan.order_bound_bytes
    return Summary(
        *sizes_bytes, plan.eager_time_s, plan.time_s, basis, reruns.total(), spilled.total(), "\n".join(lines)
    )


def _figures(plan: Plan, abstract: bool) -> list[tuple[str, str, str]]:
    def size(name: str, size_bytes: int, note: str) -> tuple[str, str, str]:
        return name, f"{size_bytes:,}" if abstract else format_bytes(size_bytes), note

    rows = [
        size("eager's peak", plan.eager_peak_bytes, ""),
        size("planned peak", plan.peak_bytes, f"{plan.peak_bytes / (plan.eager_peak_bytes or 1):.1%} of eager's"),
    ]
    if plan.arena_peak_bytes is not None:
        rows.append(size("promise", plan.arena_peak_bytes, f"with the arena's gaps ({plan.fragmentation:.2%})"))
    elif not abstract:
        rows.append(size("promise", plan.peak_bytes, "live bytes only: there is no arena"))
    rows.append(size("order bound", plan.order_bound_bytes, "reordering alone cannot go lower"))
    time = f"{plan.time_s:.4g}" + ("" if abstract else " s")
    return [*rows, ("predicted time", time, f"{plan.overhead:.2%} more than running each operator once")]


def _peak(graph: Graph, plan: Plan) -> list[tuple[str, str, str]]:
    found = blocks(graph, plan.instructions)
    moment = live_bytes(found, len(plan.instructions)).index(plan.peak_bytes) - 1
    parts = Counter[str]()
    for block in found:
        if block.first <= moment <= block.last and block.size_bytes:
            held = [value for since, value in block.values if since <= moment]
            parts[_PARTS[graph.storages[graph.values[held[-1]]].role] if held else "workspace"] += block.size_bytes
    rows = [(name, format_bytes(size), f"{size / plan.peak_bytes:.1%}") for name, size in parts.most_common()]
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
    width = max([16, *(len(name) for name, _, _ in shown)])
    lines = [f"  {name:<{width}} {amount:>12}  {note}".rstrip() for name, amount, note in shown]
    return lines + [f"  and {len(rows) - len(shown)} smaller ones"] * (len(rows) > len(shown))
