"""The fastest choice of instructions among candidates, within a budget: the ILP behind recomputation and spills.

An event is one candidate's use of one value. Whether a value is resident is tracked from event to event, and memory
from candidate to candidate, so the model is linear in the number of events. Transfers block.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lowtide.core.plan import Instruction, Plan
from lowtide.core.simulate import with_instructions
from lowtide.solve.ilp.backend import Status, size_unit, solve, to_units
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Search
from lowtide.solve.remat.state import DESTROY, DONATE, MAKE, READ, VOID
from lowtide.solve.remat.tasks import LEAST_TIME, Tasks

_CANDIDATE_WORK = 500_000
"""About the least that building the model takes."""


@dataclass(frozen=True)
class Choice:
    plan: Plan | None
    """Within the budget, and not placed. None if no such plan was found."""
    bound_s: float | None
    """On the added time. Infinite if no choice fits."""
    bound_for: str


class _Event(NamedTuple):
    slot: int
    kind: int
    size_bytes: int
    previous: int | None
    """The event before it on the same value."""


def choose(
    search: Search, plan: Plan, instructions: Sequence[Instruction], space: str, budget_bytes: int, limits: Limits
) -> Choice:
    """The best plan made of `instructions`. Each operator's first run is required, and the rest are optional.

    Sizes are rounded down, so the bound is true. If that choice does not fit in bytes, they are rounded up instead.
    """
    if limits.left < _CANDIDATE_WORK * len(instructions):
        limits.note_cut()
        return Choice(None, None, space)
    tasks = search.tasks
    slots = tasks.encode(instructions)
    unit_bytes = size_unit([*search.graph.sizes_bytes, *tasks.tasks["own_bytes"].tolist()], budget_bytes)
    bound_s = None
    for round_up in (True,) if limits.only_ilps else (False, True):  # with no plan yet, one comes before a bound
        outcome = solve(
            lambda up=round_up: _model(tasks, slots.tolist(), budget_bytes, unit_bytes, up),  # type: ignore[misc]
            limits,
            limits.overhead_gap,
        )
        if not round_up and outcome.status is Status.INFEASIBLE:
            bound_s = float("inf")
        elif not round_up and outcome.bound is not None:
            bound_s = max(0.0, outcome.bound) * tasks.unit_s
        if not outcome.solved:
            break
        chosen = slots[[outcome.values["run"].get(slot, 1) == 1 for slot in range(len(slots))]]
        found = with_instructions(search.graph, search.costs, plan, tasks.decode(chosen))
        if found.peak_bytes <= budget_bytes:
            return Choice(found, bound_s, space)
    return Choice(None, bound_s, space)


def _events(tasks: Tasks, slots: list[int]) -> list[_Event]:
    events: list[_Event] = []
    latest: dict[int, int] = {}
    for slot, task in enumerate(slots):
        first = tasks.tasks["first_use"][task]
        for value, kind in tasks.uses[first : first + tasks.tasks["use_count"][task]].tolist():
            if not tasks.values["orders"][value]:  # the first runs are given, so their order holds already
                events.append(_Event(slot, kind, int(tasks.values["size_bytes"][value]), latest.get(value)))
                latest[value] = len(events) - 1
    return events


def _model(tasks: Tasks, slots: list[int], budget_bytes: int, unit_bytes: int, round_up: bool) -> Any:
    import pyomo.environ as pyo

    def units(size_bytes: int) -> int:
        return to_units(size_bytes, unit_bytes) if round_up else int(size_bytes) // unit_bytes

    events = _events(tasks, slots)
    at_slot: list[list[int]] = [[] for _ in slots]
    for index, event in enumerate(events):
        at_slot[event.slot].append(index)
    first_slots = {task: slot for slot, task in reversed(list(enumerate(slots)))}
    required = {slot for task, slot in first_slots.items() if tasks.tasks["fewest"][task]}

    model = pyo.ConcreteModel()
    model.slots = pyo.Set(initialize=range(len(slots)))
    model.optional = pyo.Set(initialize=[slot for slot in model.slots if slot not in required])
    model.events = pyo.Set(initialize=range(len(events)))
    model.reads = pyo.Set(initialize=[e for e in model.events if events[e].kind >= READ])
    model.donations = pyo.Set(initialize=[e for e in model.events if events[e].kind == DONATE])
    model.run = pyo.Var(model.optional, domain=pyo.Binary)
    model.kept = pyo.Var(model.events, bounds=(0, 1))  # the value is resident after the event
    model.reused = pyo.Var(model.donations, bounds=(0, 1))  # the result takes over the value's bytes
    model.carried = pyo.Var(model.slots, bounds=(0, None))  # the units resident after the slot
    model.added = pyo.Var(bounds=(0, None))

    def runs(slot: int) -> Any:
        return 1 if slot in required else model.run[slot]

    def before(e: int) -> Any:
        return 0 if events[e].previous is None else model.kept[events[e].previous]

    def carried_into(slot: int) -> Any:
        return model.carried[slot - 1] if slot else 0

    @model.Constraint(model.reads)
    def read_is_resident(model: Any, e: int) -> Any:
        return before(e) >= runs(events[e].slot)

    @model.Constraint(model.events)
    def only_a_run_makes_it(model: Any, e: int) -> Any:
        change = {MAKE: 1, DESTROY: -1}.get(events[e].kind, 0)
        return model.kept[e] <= (0 if events[e].kind == VOID else before(e) + change * runs(events[e].slot))

    @model.Constraint(model.donations)
    def reuse_needs_the_run(model: Any, e: int) -> Any:
        return model.reused[e] <= runs(events[e].slot)

    @model.Constraint(model.donations)
    def reuse_ends_the_copy(model: Any, e: int) -> Any:
        return model.reused[e] + model.kept[e] <= 1

    @model.Constraint(model.slots)
    def carry(model: Any, slot: int) -> Any:
        change = sum(units(events[e].size_bytes) * (model.kept[e] - before(e)) for e in at_slot[slot])
        return model.carried[slot] == carried_into(slot) + change

    @model.Constraint(model.slots)
    def within_budget(model: Any, slot: int) -> Any:
        own = units(tasks.tasks["own_bytes"][slots[slot]]) * runs(slot)
        reused = sum(units(events[e].size_bytes) * model.reused[e] for e in at_slot[slot] if e in model.donations)
        return 0 * model.added + carried_into(slot) + own - reused <= budget_bytes // unit_bytes

    times = (tasks.tasks["time"] - LEAST_TIME).clip(0).tolist()
    model.total = pyo.Constraint(expr=model.added >= sum(times[slots[s]] * model.run[s] for s in model.optional))
    model.objective = pyo.Objective(expr=model.added)
    return model
