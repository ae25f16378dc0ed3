"""Hands a built Pyomo model to one solver, and puts its answer in common terms.

This runs in the child that `backend` forks, whose standard output is the file `log` in `folder`. GLPK and HiGHS read
Pyomo's LP file through their wheels, so neither needs a program on the path.
"""

import math
import re
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from lowtide.solve.limits import Limits


class Status(StrEnum):
    OPTIMAL = "optimal"
    """Within the gap that was asked for."""
    FEASIBLE = "feasible"
    INFEASIBLE = "infeasible"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Outcome:
    status: Status
    values: dict[str, dict[Any, float]] = field(default_factory=dict)
    """By variable name, then index (None for a scalar). Integer variables are rounded. Empty with no solution."""
    objective: float | None = None
    bound: float | None = None
    """Proven, up to the solver's tolerance. There may be one without a solution."""

    @property
    def solved(self) -> bool:
        return self.status in (Status.OPTIMAL, Status.FEASIBLE)


def run(model: Any, limits: Limits, gap: float, relax: bool, folder: Path) -> Outcome:
    import pyomo.environ as pyo

    if relax:
        pyo.TransformationFactory("core.relax_integer_vars").apply_to(model)
    if limits.solver in ("glpk", "highs"):
        path = folder / "model.lp"
        _, key = model.write(str(path))
        outcome, columns = (_glpk if limits.solver == "glpk" else _highs)(path, limits, gap)
        variables = model.solutions.symbol_map[key].bySymbol
        for name in columns.keys() & variables.keys():
            variables[name].set_value(columns[name], skip_validation=True)
    else:
        outcome = _other(model, limits, gap, folder)
    if outcome.bound is not None and not math.isfinite(outcome.bound):
        outcome = replace(outcome, bound=None)
    if not outcome.solved:
        return outcome
    values = {var.name: {at: _value(var[at]) for at in var} for var in model.component_objects(pyo.Var)}
    return replace(outcome, values=values)


def _value(variable: Any) -> float:
    if variable.value is None:  # no constraint mentions it, so any value within its bounds will do
        return next((bound for bound in variable.bounds if bound is not None), 0)
    return round(variable.value) if variable.is_integer() else variable.value


def _glpk(path: Path, limits: Limits, gap: float) -> tuple[Outcome, dict[str, float]]:
    import swiglpk as glp

    def remaining_ms() -> int:
        return int(min(1 + 1000 * limits.remaining_s, 1e9))

    def columns(read: Any) -> dict[str, float]:
        return {glp.glp_get_col_name(lp, at): read(lp, at) for at in range(1, glp.glp_get_num_cols(lp) + 1)}

    lp = glp.glp_create_prob()
    if glp.glp_read_lp(lp, None, str(path)):
        raise ValueError(path.with_name("log").read_text())
    # The relaxation is solved apart: left to `glp_intopt`, it would get the whole time limit for itself.
    simplex = glp.glp_smcp()
    glp.glp_init_smcp(simplex)
    simplex.tm_lim, simplex.meth, simplex.presolve = remaining_ms(), glp.GLP_DUALP, glp.GLP_ON
    glp.glp_scale_prob(lp, glp.GLP_SF_AUTO)
    code = glp.glp_simplex(lp, simplex)
    if code in (glp.GLP_ENOPFS, glp.GLP_EBOUND) or glp.glp_get_status(lp) == glp.GLP_NOFEAS:
        return Outcome(Status.INFEASIBLE), {}
    if code or glp.glp_get_status(lp) != glp.GLP_OPT:
        return Outcome(Status.UNKNOWN), {}
    bound = glp.glp_get_obj_val(lp)
    if not glp.glp_get_num_int(lp):
        return Outcome(Status.OPTIMAL, objective=bound, bound=bound), columns(glp.glp_get_col_prim)

    search = glp.glp_iocp()
    glp.glp_init_iocp(search)
    search.tm_lim, search.mip_gap, search.tol_int = remaining_ms(), gap, 1e-6
    code = glp.glp_intopt(lp, search)
    found = glp.glp_mip_status(lp)
    if found == glp.GLP_NOFEAS:
        return Outcome(Status.INFEASIBLE), {}
    logged = re.findall(r"^\+.* [<>]= +(-?\d\.\d+e[+-]\d+)", path.with_name("log").read_text(), re.MULTILINE)
    bound = float(logged[-1]) if logged else bound  # GLPK gives the tree's bound nowhere else
    if found == glp.GLP_UNDEF:
        return Outcome(Status.UNKNOWN, bound=bound), {}
    objective = glp.glp_mip_obj_val(lp)
    status = Status.OPTIMAL if found == glp.GLP_OPT or code == glp.GLP_EMIPGAP else Status.FEASIBLE
    bound = objective if found == glp.GLP_OPT else bound
    return Outcome(status, objective=objective, bound=bound), columns(glp.glp_mip_col_val)


def _highs(path: Path, limits: Limits, gap: float) -> tuple[Outcome, dict[str, float]]:
    import highspy

    highs = highspy.Highs()
    if highs.readModel(str(path)) == highspy.HighsStatus.kError:
        raise ValueError(path.with_name("log").read_text())
    options = {"time_limit": limits.remaining_s, "mip_rel_gap": float(gap), "threads": 1, "random_seed": limits.seed}
    for name, value in options.items():
        highs.setOptionValue(name, value)
    highs.run()
    ended, info, lp = highs.getModelStatus(), highs.getInfo(), highs.getLp()
    if ended == highspy.HighsModelStatus.kInfeasible:
        return Outcome(Status.INFEASIBLE), {}
    status = Status.OPTIMAL if ended == highspy.HighsModelStatus.kOptimal else Status.FEASIBLE
    bound = info.objective_function_value if status is Status.OPTIMAL else None
    if highspy.HighsVarType.kInteger in lp.integrality_ and info.mip_node_count >= 0:
        bound = info.mip_dual_bound
    if info.primal_solution_status != highspy.kSolutionStatusFeasible:
        return Outcome(Status.UNKNOWN, bound=bound), {}
    columns = dict(zip(lp.col_names_, highs.getSolution().col_value, strict=True))
    return Outcome(status, objective=info.objective_function_value, bound=bound), columns


_OPTION_NAMES = {
    "cbc": ("seconds", "ratioGap"),
    "cplex": ("timelimit", "mip_tolerances_mipgap"),
    "gurobi": ("TimeLimit", "MIPGap"),
    "scip": ("limits/time", "limits/gap"),
    "xpress": ("maxtime", "miprelstop"),
    "appsi_highs": ("time_limit", "mip_rel_gap"),
}
"""What each family calls its time limit and its gap. One that is not listed runs until it ends or is killed."""


def _other(model: Any, limits: Limits, gap: float, folder: Path) -> Outcome:
    import pyomo.environ as pyo
    from pyomo.common.tempfiles import TempfileManager

    TempfileManager.tempdir = str(folder)
    solver = pyo.SolverFactory(limits.solver)
    for family, (time_name, gap_name) in _OPTION_NAMES.items():
        if str(limits.solver).startswith(family):
            solver.options[time_name], solver.options[gap_name] = max(1, int(limits.remaining_s)), gap
    results = solver.solve(model, load_solutions=False)
    ended = results.solver.termination_condition
    if ended == pyo.TerminationCondition.infeasible:
        return Outcome(Status.INFEASIBLE)
    goal = next(model.component_data_objects(pyo.Objective, active=True))
    bound = results.problem.lower_bound if goal.is_minimizing() else results.problem.upper_bound
    bound = bound if isinstance(bound, int | float) else None
    if not len(results.solution) or ended == pyo.TerminationCondition.intermediateNonInteger:
        return Outcome(Status.UNKNOWN, bound=bound)
    results.solver.status = pyo.SolverStatus.ok  # Pyomo refuses to load from a run that a limit stopped
    model.solutions.load_from(results)
    status = Status.OPTIMAL if ended == pyo.TerminationCondition.optimal else Status.FEASIBLE
    return Outcome(status, objective=pyo.value(goal), bound=bound)
