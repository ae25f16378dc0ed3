"""A lower bound on the time that a budget adds, for every plan with a given order of first runs.

Take the first run of one operator. Each value made before it and needed after it is then resident, or is fetched or
recomputed later; and a recomputed operator needs its own inputs in the same way. What is resident must fit. This is
the minimum cut of AOTAutograd's partitioner under a budget. It holds at any moment, so the linear relaxation at a few
of the tightest moments bounds every plan, however often and wherever it recomputes.
"""

from dataclasses import dataclass
from typing import Any

from lowtide.core.plan import Plan
from lowtide.core.simulate import blocks, live_bytes, run_instructions
from lowtide.solve.ilp.backend import Status, solve
from lowtide.solve.ilp.remat import first_runs
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Search
from lowtide.solve.remat.tasks import can_spill

SPACE = "plans with this order of first runs"
_MOST_MOMENTS = 8
_MOST_OPERATORS = 1500
"""Over all moments, unless one alone has more."""
_BUDGET_UNITS = 1000
_OPERATOR_WORK = 200_000
"""About the least that building the model takes."""


@dataclass(frozen=True)
class _Moment:
    """What matters at one first run. Values that are resident in every plan are left out, and take from the room."""

    room_bytes: int
    needed: list[int]
    """Values that a later first run reads, or that are outputs."""
    values: list[int]
    """Those, and all that recomputing them may need."""
    inputs: dict[int, list[int]]
    """For each operator that may run again, its reads among `values`."""
    destroyed: set[int]
    """Values whose first copy is gone by now."""


def overhead_bound_s(search: Search, plan: Plan, budget_bytes: int, limits: Limits) -> float | None:
    """Seconds that no plan within the budget can avoid adding, if it has the first runs of `plan`."""
    order = first_runs(plan)
    if limits.left < _OPERATOR_WORK * len(order):
        limits.note_cut()
        return None
    limits.spend_passes(1, len(order))
    live = live_bytes(blocks(search.graph, run_instructions(search.costs, order)), len(order))[1:-1]
    over = [at for at, size_bytes in enumerate(live) if size_bytes > budget_bytes]
    if not over:
        return 0.0
    count = max(1, min(_MOST_MOMENTS, _MOST_OPERATORS // len(order), len(over)))
    parts = (over[part * len(over) // count : (part + 1) * len(over) // count] for part in range(count))
    tightest = [max(part, key=live.__getitem__) for part in parts]

    def build() -> Any:
        return _model(search, [_moment(search, order, at, budget_bytes) for at in tightest], max(1, budget_bytes))

    outcome = solve(build, limits, 0.0, relax=True)
    if outcome.status is Status.INFEASIBLE:
        return float("inf")
    return None if outcome.bound is None else max(0.0, outcome.bound) * search.tasks.unit_s


def _moment(search: Search, order: list[int], at: int, budget_bytes: int) -> _Moment:
    graph, sizes = search.graph, search.graph.sizes_bytes
    running, past = graph.operators[order[at]], [graph.operators[index] for index in order[:at]]
    made = {*graph.initial, *(value for operator in past for value in operator.results)}
    destroyed = {old for operator in past for old, _ in operator.writes}
    needed = made & {*graph.outputs, *(value for index in order[at + 1 :] for value in graph.operators[index].reads)}

    def can_rerun(index: int | None) -> bool:
        if index is None or not search.levers.recompute or graph.operators[index].once:
            return False
        reads = graph.operators[index].reads
        return not any(value in destroyed and graph.values[value] in graph.held_storages for value in reads)

    resident = {*running.reads}
    resident.update(v for v in needed if not can_rerun(graph.producers.get(v)) and not _spills(search, v))
    own_bytes = search.costs.operators[order[at]].workspace_bytes + sum(sizes[value] for value in running.makes)
    room_bytes = budget_bytes - own_bytes - sum(sizes[value] for value in resident if value != running.overwrites)
    values, inputs = sorted(needed - resident), {}
    seen = resident.union(values)
    for value in values:
        maker = graph.producers.get(value)
        if maker is not None and maker not in inputs and can_rerun(maker):
            inputs[maker] = [read for read in graph.operators[maker].reads if read not in resident]
            values += [read for read in inputs[maker] if read not in seen]
            seen.update(inputs[maker])
    return _Moment(room_bytes, sorted(needed - resident), values, inputs, destroyed)


def _spills(search: Search, value: int) -> bool:
    return search.levers.spill and can_spill(search.graph, value)


def _model(search: Search, moments: list[_Moment], budget_bytes: int) -> Any:
    import pyomo.environ as pyo

    graph, costs, sizes, unit_s = search.graph, search.costs, search.graph.sizes_bytes, search.tasks.unit_s
    model = pyo.ConcreteModel()
    model.moments = pyo.Set(initialize=range(len(moments)))
    model.values_at = pyo.Set(dimen=2, initialize=[(t, v) for t in model.moments for v in moments[t].values])
    model.operators_at = pyo.Set(dimen=2, initialize=[(t, o) for t in model.moments for o in moments[t].inputs])
    model.needs = pyo.Set(dimen=2, initialize=[(t, v) for t in model.moments for v in moments[t].needed])
    model.reads = pyo.Set(dimen=3, initialize=[(t, o, v) for t, o in model.operators_at for v in moments[t].inputs[o]])
    model.gone = pyo.Set(dimen=2, initialize=[(t, v) for t, v in model.values_at if v in moments[t].destroyed])
    model.operators = pyo.Set(initialize=sorted({*(o for _, o in model.operators_at), *graph.producers.values()}))
    model.spillable = pyo.Set(initialize=sorted({v for _, v in model.values_at if _spills(search, v)}))
    model.kept = pyo.Var(model.values_at, bounds=(0, 1))  # resident at the moment
    model.later = pyo.Var(model.operators_at, bounds=(0, 1))  # runs again after the moment
    model.rerun = pyo.Var(model.operators, bounds=(0, 1))  # runs again at some time
    model.spilled = pyo.Var(model.spillable, bounds=(0, 1))  # is spilled and fetched at some time
    model.added = pyo.Var(bounds=(0, None))

    def fetched(value: int) -> Any:
        return model.spilled[value] if value in model.spillable else 0

    def available(t: int, value: int) -> Any:
        maker = graph.producers.get(value)
        return model.kept[t, value] + fetched(value) + (model.later[t, maker] if maker in moments[t].inputs else 0)

    @model.Constraint(model.needs)
    def needed_is_available(model: Any, t: int, value: int) -> Any:
        return available(t, value) >= 1

    @model.Constraint(model.reads)
    def input_is_available(model: Any, t: int, operator: int, value: int) -> Any:
        return available(t, value) >= model.later[t, operator]

    @model.Constraint(model.operators_at)
    def later_is_a_rerun(model: Any, t: int, operator: int) -> Any:
        return model.rerun[operator] >= model.later[t, operator]

    @model.Constraint(model.gone)
    def destroyed_needs_a_new_copy(model: Any, t: int, value: int) -> Any:
        maker = graph.producers[value]
        remade = model.rerun[maker] if search.levers.recompute and not graph.operators[maker].once else 0
        return model.kept[t, value] <= remade + fetched(value)

    @model.Constraint(model.moments)
    def within_budget(model: Any, t: int) -> Any:
        scale = _BUDGET_UNITS / budget_bytes
        kept = sum(scale * sizes[value] * model.kept[t, value] for value in moments[t].values)
        return 0 * model.added + kept <= scale * moments[t].room_bytes

    transfers = costs.transfers
    computing = sum(costs.operators[index].rerun_s / unit_s * model.rerun[index] for index in model.operators)
    spilling, fetching = (
        sum(time_s(sizes[value]) / unit_s * model.spilled[value] for value in model.spillable)
        for time_s in (transfers.spill_s, transfers.fetch_s)
    )
    if transfers.can_hide:  # the step lasts at least as long as any engine is busy
        model.compute_engine = pyo.Constraint(expr=model.added >= computing)
        model.spill_engine = pyo.Constraint(expr=model.added >= spilling - costs.total_s / unit_s)
        model.fetch_engine = pyo.Constraint(expr=model.added >= fetching - costs.total_s / unit_s)
    else:
        model.one_engine = pyo.Constraint(expr=model.added >= computing + spilling + fetching)
    model.objective = pyo.Objective(expr=model.added)
    return model
