"""Ordering as a time-indexed ILP, after MODeL (Steiner et al., ICML 2023), over a window of an order.

The model has O(window²) binaries. Where the window is the whole graph and sizes are whole units, its optimum is the
lowest peak. Only the solver's order is kept: the caller scores it again in bytes.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowtide.solve.ilp.backend import size_unit, solve, to_units
from lowtide.solve.limits import Limits
from lowtide.solve.order.problem import Ints, Problem
from lowtide.solve.order.schedule import Schedule


@dataclass(frozen=True)
class _Window:
    """Operators are numbered within the window. Amounts are units above what is live when it starts."""

    precedences: list[tuple[int, int]]
    made: list[int]
    workspace: list[int]
    size: dict[int, int]
    """Of each storage that dies within the window."""
    users: dict[int, list[int]]
    heirs: dict[int, list[int]]
    """The users that may write their result over it."""


def best_window(problem: Problem, schedule: Schedule, start: int, stop: int, limits: Limits) -> Ints | None:
    """The order of positions `start:stop` with the lowest peak that the solver finds in time, if it finds one."""
    window = _window(problem, schedule, start, stop)
    outcome = solve(lambda: _model(window), limits, gap=0.0)
    if not outcome.solved:
        return None
    done = outcome.values["done"]
    count = stop - start
    moments = [count - sum(done[operator, moment] for moment in range(count)) for operator in range(count)]
    if any(moments[earlier] >= moments[later] for earlier, later in window.precedences):
        return None
    return schedule.order[start:stop][np.argsort(moments, kind="stable")]


def _window(problem: Problem, schedule: Schedule, start: int, stop: int) -> _Window:
    operators = schedule.order[start:stop]
    precedences, users, heirs = [], defaultdict(list), defaultdict(list)
    for index, operator in enumerate(operators):
        earlier = problem.earlier[problem.earlier_start[operator] : problem.earlier_start[operator + 1]]
        precedences += [(at - start, index) for at in schedule.position[earlier].tolist() if at >= start]
        for storage in problem.uses[problem.uses_start[operator] : problem.uses_start[operator + 1]].tolist():
            if schedule.position[schedule.last_user[storage]] < stop:
                users[storage].append(index)
                if storage == problem.donor[operator]:
                    heirs[storage].append(index)
    made, workspace = problem.made_bytes[operators].tolist(), problem.workspace_bytes[operators].tolist()
    size = {storage: int(problem.size_bytes[storage]) for storage in users}
    unit = size_unit([*made, *workspace, *size.values()])
    return _Window(
        precedences,
        [to_units(amount, unit) for amount in made],
        [to_units(amount, unit) for amount in workspace],
        {storage: to_units(amount, unit) for storage, amount in size.items()},
        users,
        heirs,
    )


def _model(window: _Window) -> Any:
    import pyomo.environ as pyo

    model = pyo.ConcreteModel()
    model.operators = pyo.Set(initialize=range(len(window.made)))
    model.moments = pyo.Set(initialize=range(len(window.made)))
    model.storages = pyo.Set(initialize=list(window.size))
    model.precedences = pyo.Set(initialize=window.precedences, dimen=2)
    model.uses = pyo.Set(initialize=[(s, user) for s, users in window.users.items() for user in users], dimen=2)

    model.done = pyo.Var(model.operators, model.moments, domain=pyo.Binary, doc="it runs at this moment or before")
    model.freed = pyo.Var(model.storages, model.moments, bounds=(0, 1), doc="its bytes are free, or an heir has them")
    model.peak = pyo.Var()

    def done_before(operator: int, moment: int) -> Any:
        return model.done[operator, moment - 1] if moment else 0

    def runs(operator: int, moment: int) -> Any:
        return model.done[operator, moment] - done_before(operator, moment)

    @model.Constraint(model.moments)
    def one_at_a_time(model: Any, moment: int) -> Any:
        return sum(model.done[operator, moment] for operator in model.operators) == moment + 1

    @model.Constraint(model.operators, model.moments)
    def stays_done(_: Any, operator: int, moment: int) -> Any:
        return runs(operator, moment) >= 0

    @model.Constraint(model.precedences, model.moments)
    def waits(model: Any, earlier: int, later: int, moment: int) -> Any:
        return model.done[later, moment] <= done_before(earlier, moment)

    @model.Constraint(model.uses, model.moments)
    def outlasts_its_users(model: Any, storage: int, user: int, moment: int) -> Any:
        finished = model.done[user, moment] if user in window.heirs[storage] else done_before(user, moment)
        return model.freed[storage, moment] <= finished

    @model.Constraint(model.moments)
    def under_the_peak(model: Any, moment: int) -> Any:
        made = sum(window.made[op] * model.done[op, moment] for op in model.operators)
        workspace = sum(window.workspace[op] * runs(op, moment) for op in model.operators)
        freed = sum(window.size[storage] * model.freed[storage, moment] for storage in model.storages)
        return made + workspace - freed <= model.peak

    model.lowest_peak = pyo.Objective(expr=model.peak)
    return model
