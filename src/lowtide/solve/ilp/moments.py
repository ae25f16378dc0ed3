"""Orders a whole graph with MODeL's time-indexed ILP (Steiner et al., ICML 2023), for only the moments that matter.

With a moment for every operator, that model is beyond free solvers on a real network. Here a moment is the run of one
*anchor*, and each round adds the operators at which the last solution was too high. As in MODeL, an operator has no
variable where precedence alone decides whether it has run. With one anchor, the optimum bounds every order.
"""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from lowtide.solve.ilp.backend import Status, solve
from lowtide.solve.limits import Limits
from lowtide.solve.order.problem import Ints, Problem
from lowtide.solve.order.schedule import Schedule, peak_bytes, rearrange, schedule_of

_UNITS = 10_000
"""Of the first peak."""
_TOLERANCE = 1e-6
_TIDINESS = 0.1
"""The weight of the other moments beside the highest."""


def order_by_ilp(problem: Problem, best: Schedule, limits: Limits) -> int:
    """Improve the schedule in place, and return the bound."""
    unit_bytes, bound_bytes, before_bytes = max(1, peak_bytes(problem, best)) / _UNITS, problem.edge_bytes, math.inf
    rounds = limits.share(0.9)
    while peak_bytes(problem, best) < before_bytes * (1 - limits.order_gap):  # anchors keep their order, so start anew
        before_bytes = peak_bytes(problem, best)
        bound_bytes = max(bound_bytes, _rounds(problem, best, unit_bytes, rounds))
        if bound_bytes >= peak_bytes(problem, best) * (1 - limits.order_gap):
            break
    return min(max(bound_bytes, _bound_bytes(problem, best, unit_bytes, limits)), peak_bytes(problem, best))


def _rounds(problem: Problem, best: Schedule, unit_bytes: float, limits: Limits) -> int:
    current, anchors, level_bytes = schedule_of(problem, best.order), list[int](), 0.0
    while new := _too_high(current, anchors, level_bytes / (1 - limits.order_gap)):
        anchors = sorted([*anchors, *new], key=lambda operator: current.position[operator])
        outcome = solve(lambda: _model(problem, anchors, unit_bytes), limits, limits.order_gap / 2)  # noqa: B023
        if not outcome.solved:
            break
        level_bytes = outcome.values["peak"][None] * unit_bytes
        rearrange(problem, current, 0, _order(problem, current, anchors, outcome.values["done"]))
        if peak_bytes(problem, current) <= peak_bytes(problem, best):
            rearrange(problem, best, 0, current.order)
    return _bound_bytes(problem, best, unit_bytes, limits)


def _bound_bytes(problem: Problem, best: Schedule, unit_bytes: float, limits: Limits) -> int:
    """The least memory in which the highest operator can run."""
    if not len(best.order):
        return 0
    highest = int(best.order[best.during_bytes.argmax()])
    outcome = solve(lambda: _model(problem, [highest], unit_bytes), limits, 0.0, relax=True)
    is_proven = outcome.status is Status.OPTIMAL
    return math.floor(outcome.values["peak"][None] * unit_bytes * (1 - _TOLERANCE)) if is_proven else 0


def _too_high(schedule: Schedule, anchors: list[int], level_bytes: float) -> list[int]:
    """Between each two anchors, the highest operator, if it is above the level."""
    cuts = [-1, *schedule.position[anchors].tolist(), len(schedule.order)]
    highest = (a + 1 + int(schedule.during_bytes[a + 1 : b].argmax()) for a, b in pairwise(cuts) if b > a + 1)
    return [int(schedule.order[at]) for at in highest if schedule.during_bytes[at] > level_bytes]


def _row(starts: Ints, members: Ints, operator: int) -> list[int]:
    return list(members[starts[operator] : starts[operator + 1]].tolist())


def _decided(problem: Problem, anchors: list[int]) -> list[dict[int, int]]:
    """For each moment: one for the operators that must have run, and zero for those that cannot have."""

    def reached(operators: list[int], starts: Ints, members: Ints) -> set[int]:
        found, waiting = set(operators), list(operators)
        while waiting:
            new = set(_row(starts, members, waiting.pop())) - found
            found |= new
            waiting += new
        return found

    return [
        dict.fromkeys(reached(anchors[: at + 1], problem.earlier_start, problem.earlier), 1)
        | dict.fromkeys(reached(anchors[at:], problem.later_start, problem.later), 0)
        for at in range(len(anchors))
    ]


def _order(problem: Problem, schedule: Schedule, anchors: list[int], done: dict[Any, float]) -> Ints:
    """Between two anchors, operators keep their order."""
    decided, stages = _decided(problem, anchors), []
    for operator in schedule.order.tolist():
        waits = sum(1 - round(known.get(operator, done.get((operator, at), 0))) for at, known in enumerate(decided))
        stages.append(2 * waits - (operator in anchors))
    return schedule.order[np.argsort(stages, kind="stable")]


def _model(problem: Problem, anchors: list[int], unit_bytes: float) -> Any:
    import pyomo.environ as pyo

    decided, operators = _decided(problem, anchors), range(len(problem.made_bytes))
    users: dict[int, list[int]] = {}
    for operator in operators:
        for storage in _row(problem.uses_start, problem.uses, operator):
            users.setdefault(storage, []).append(operator)
    # The users that may still be to come. An anchor that writes its result over a storage frees it at once.
    pending = {
        (storage, t): [u for u in its if decided[t].get(u) != 1 and (u != anchor or problem.donor[u] != storage)]
        for storage, its in users.items()
        for t, anchor in enumerate(anchors)
    }
    undecided = {key: its for key, its in pending.items() if its and all(u not in decided[key[1]] for u in its)}

    model = pyo.ConcreteModel()
    model.moments = pyo.Set(initialize=range(len(anchors)))
    model.open = pyo.Set(dimen=2, initialize=[(o, t) for t in model.moments for o in operators if o not in decided[t]])
    model.precedences = pyo.Set(
        dimen=3,
        initialize=[
            (e, o, t)
            for o, t in model.open
            for e in _row(problem.earlier_start, problem.earlier, o)
            if (e, t) in model.open
        ],
    )
    model.uses = pyo.Set(dimen=3, initialize=[(s, u, t) for (s, t), its in undecided.items() for u in its])
    model.done = pyo.Var(model.open, domain=pyo.Binary, doc="it runs before this moment's anchor")
    model.freed = pyo.Var(list(undecided), bounds=(0, 1))
    model.live = pyo.Var(model.moments)
    model.peak = pyo.Var()

    def done(operator: int, t: int) -> Any:
        return decided[t][operator] if operator in decided[t] else model.done[operator, t]

    def freed(storage: int, t: int) -> Any:
        return model.freed[storage, t] if (storage, t) in undecided else int(not pending[storage, t])

    @model.Constraint(model.open)
    def stays_done(model: Any, operator: int, t: int) -> Any:
        return (
            model.done[operator, t] <= done(operator, t + 1) if (operator, t + 1) in model.open else pyo.Constraint.Skip
        )

    @model.Constraint(model.precedences)
    def waits(model: Any, earlier: int, later: int, t: int) -> Any:
        return model.done[later, t] <= model.done[earlier, t]

    @model.Constraint(model.uses)
    def outlasts_its_users(model: Any, storage: int, user: int, t: int) -> Any:
        return model.freed[storage, t] <= model.done[user, t]

    @model.Constraint(model.moments)
    def memory(model: Any, t: int) -> Any:
        own_bytes = problem.start_bytes + int(problem.made_bytes[anchors[t]] + problem.workspace_bytes[anchors[t]])
        made = sum(int(problem.made_bytes[o]) / unit_bytes * done(o, t) for o in operators)
        gone = sum(int(problem.size_bytes[s]) / unit_bytes * freed(s, t) for s in users)
        return model.live[t] == own_bytes / unit_bytes + made - gone

    @model.Constraint(model.moments)
    def under_the_peak(model: Any, t: int) -> Any:
        return model.live[t] <= model.peak

    model.lowest_peak = pyo.Objective(expr=model.peak + _TIDINESS / len(anchors) * sum(model.live.values()))
    return model
