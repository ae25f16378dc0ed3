"""Hands a built Pyomo model to one solver, and puts its answer in common terms.

This runs in the child that `backend` forks, whose standard output is the file `log` in `folder`. GLPK and HiGHS read
Pyomo's LP file through their wheels, so neither needs a program on the path.
"""

import ctypes
import math
import re
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from lowtide.solve.limits import Limits

_FORK_WORK, _BUILDING_WORK, _ITERATION_WORK = 30_000_000, 60_000, 30
"""The last two are for each variable and constraint. They cover Pyomo's Python, and one pivot of the simplex method."""
_LEAST_SIZE = 300
_NODE_ITERATIONS = 10
"""What a node of the search costs, beside its pivots."""
_HIGHS_STEP_ITERATIONS = 120
"""HiGHS tells no count of pivots while it searches. This is about what it does between two callbacks."""


class Status(StrEnum):
    OPTIMAL = "optimal"
    """Within the gap that was asked for."""
    FEASIBLE = "feasible"
    INFEASIBLE = "infeasible"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Solution:
    status: Status
    values: dict[str, dict[Any, float]] = field(default_factory=dict)
    """By variable name, then index (None for a scalar). Integer variables are rounded. Empty with no solution."""
    objective: float | None = None
    bound: float | None = None
    """Proven, up to the solver's tolerance. There may be one without a solution."""
    work: int = 0

    @property
    def solved(self) -> bool:
        return self.status in (Status.OPTIMAL, Status.FEASIBLE)


def run(model: Any, limits: Limits, gap: float, relax: bool, folder: Path) -> Solution:
    import pyomo.environ as pyo

    if relax:
        pyo.TransformationFactory("core.relax_integer_vars").apply_to(model)
    size = model.nvariables() + model.nconstraints()
    building_work, iteration_work = _FORK_WORK + _BUILDING_WORK * size, _ITERATION_WORK * (size + _LEAST_SIZE)
    if (allowed := min((limits.left - building_work) // iteration_work, 2**30)) <= 0:
        return Solution(Status.UNKNOWN, work=building_work)
    if limits.solver in ("glpk", "highs"):
        path = folder / "model.lp"
        _, key = model.write(str(path))
        outcome, columns = (
            _glpk(path, allowed, gap) if limits.solver == "glpk" else _highs(path, allowed, gap, limits.seed)
        )
        variables = model.solutions.symbol_map[key].bySymbol
        for name in columns.keys() & variables.keys():
            variables[name].set_value(columns[name], skip_validation=True)
    else:
        outcome = _other(model, str(limits.solver), allowed, gap, folder)
        outcome = replace(outcome, work=allowed * (outcome.status in (Status.FEASIBLE, Status.UNKNOWN)))
    outcome = replace(outcome, work=building_work + outcome.work * iteration_work)  # an engine counts iterations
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


_GlpkCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class _GlpkSearch(ctypes.Structure):
    """The head of `glp_iocp` in glpk.h. GLPK has no limit on nodes, and its wheel cannot set the callback."""

    _fields_ = (
        ("methods", ctypes.c_int * 3),
        ("tolerances", ctypes.c_double * 2),
        ("times", ctypes.c_int * 3),
        ("cb_func", _GlpkCallback),
    )


def _glpk(path: Path, allowed: int, gap: float) -> tuple[Solution, dict[str, float]]:
    import swiglpk as glp

    library, callbacks = ctypes.CDLL(glp._swiglpk.__file__), 0

    def iterations() -> int:
        return int(glp.glp_get_it_cnt(lp)) + callbacks * _NODE_ITERATIONS // 5  # a node makes about five

    @_GlpkCallback
    def at_each_step(tree: int, _: int) -> None:
        nonlocal callbacks
        callbacks += 1
        if iterations() >= allowed:
            library.glp_ios_terminate(ctypes.c_void_p(tree))

    def columns(read: Any) -> dict[str, float]:
        return {glp.glp_get_col_name(lp, at): read(lp, at) for at in range(1, glp.glp_get_num_cols(lp) + 1)}

    lp = glp.glp_create_prob()
    if glp.glp_read_lp(lp, None, str(path)):
        raise ValueError(path.with_name("log").read_text())
    # The relaxation is solved apart: left to `glp_intopt`, it would have no limit.
    simplex = glp.glp_smcp()
    glp.glp_init_smcp(simplex)
    simplex.it_lim, simplex.meth, simplex.presolve = allowed, glp.GLP_DUALP, glp.GLP_ON
    glp.glp_scale_prob(lp, glp.GLP_SF_AUTO)
    code = glp.glp_simplex(lp, simplex)
    if code in (glp.GLP_ENOPFS, glp.GLP_EBOUND) or glp.glp_get_status(lp) == glp.GLP_NOFEAS:
        return Solution(Status.INFEASIBLE, work=iterations()), {}
    if code or glp.glp_get_status(lp) != glp.GLP_OPT:
        return Solution(Status.UNKNOWN, work=allowed), {}
    bound = glp.glp_get_obj_val(lp)
    if not glp.glp_get_num_int(lp):
        return Solution(Status.OPTIMAL, objective=bound, bound=bound, work=iterations()), columns(glp.glp_get_col_prim)

    search = glp.glp_iocp()
    glp.glp_init_iocp(search)
    search.mip_gap, search.tol_int = gap, 1e-6
    _GlpkSearch.from_address(int(search.this)).cb_func = at_each_step
    code = glp.glp_intopt(lp, search)
    found = glp.glp_mip_status(lp)
    if found == glp.GLP_NOFEAS:
        return Solution(Status.INFEASIBLE, work=iterations()), {}
    logged = re.findall(r"^\+.* [<>]= +(-?\d\.\d+e[+-]\d+)", path.with_name("log").read_text(), re.MULTILINE)
    bound = float(logged[-1]) if logged else bound  # GLPK gives the tree's bound nowhere else
    if found == glp.GLP_UNDEF:
        return Solution(Status.UNKNOWN, bound=bound, work=iterations()), {}
    objective = glp.glp_mip_obj_val(lp)
    status = Status.OPTIMAL if found == glp.GLP_OPT or code == glp.GLP_EMIPGAP else Status.FEASIBLE
    bound = objective if found == glp.GLP_OPT else bound
    return Solution(status, objective=objective, bound=bound, work=iterations()), columns(glp.glp_mip_col_val)


def _highs(path: Path, allowed: int, gap: float, seed: int) -> tuple[Solution, dict[str, float]]:
    import highspy

    callbacks = 0

    def at_each_step(event: Any) -> None:
        nonlocal callbacks
        callbacks += 1
        event.interrupt(callbacks * _HIGHS_STEP_ITERATIONS >= allowed)

    highs = highspy.Highs()
    if highs.readModel(str(path)) == highspy.HighsStatus.kError:
        raise ValueError(path.with_name("log").read_text())
    options = {"simplex_iteration_limit": allowed, "mip_rel_gap": float(gap), "threads": 1, "random_seed": seed}
    for name, value in options.items():
        highs.setOptionValue(name, value)
    highs.cbMipInterrupt.subscribe(at_each_step)
    highs.run()
    ended, info, lp = highs.getModelStatus(), highs.getInfo(), highs.getLp()
    work = callbacks * _HIGHS_STEP_ITERATIONS or max(0, info.simplex_iteration_count)
    if ended == highspy.HighsModelStatus.kInfeasible:
        return Solution(Status.INFEASIBLE, work=work), {}
    status = Status.OPTIMAL if ended == highspy.HighsModelStatus.kOptimal else Status.FEASIBLE
    bound = info.objective_function_value if status is Status.OPTIMAL else None
    if highspy.HighsVarType.kInteger in lp.integrality_ and info.mip_node_count >= 0:
        bound = info.mip_dual_bound
    if info.primal_solution_status != highspy.kSolutionStatusFeasible:
        return Solution(Status.UNKNOWN, bound=bound, work=work), {}
    columns = dict(zip(lp.col_names_, highs.getSolution().col_value, strict=True))
    return Solution(status, objective=info.objective_function_value, bound=bound, work=work), columns


_OPTION_NAMES = {
    "cbc": ("maxNodes", "ratioGap"),
    "cplex": ("mip_limits_nodes", "mip_tolerances_mipgap"),
    "gurobi": ("NodeLimit", "MIPGap"),
    "scip": ("limits/nodes", "limits/gap"),
    "xpress": ("maxnode", "miprelstop"),
    "appsi_highs": ("mip_max_nodes", "mip_rel_gap"),
}
"""What each family calls its limit on nodes, and its gap. One that is not listed runs until it ends or is killed."""


def _other(model: Any, name: str, allowed: int, gap: float, folder: Path) -> Solution:
    import pyomo.environ as pyo
    from pyomo.common.tempfiles import TempfileManager

    TempfileManager.tempdir = str(folder)
    solver = pyo.SolverFactory(name)
    for family, (nodes_name, gap_name) in _OPTION_NAMES.items():
        if name.startswith(family):
            solver.options[nodes_name], solver.options[gap_name] = 1 + allowed // (10 * _NODE_ITERATIONS), gap
    results = solver.solve(model, load_solutions=False)
    ended = results.solver.termination_condition
    if ended == pyo.TerminationCondition.infeasible:
        return Solution(Status.INFEASIBLE)
    goal = next(model.component_data_objects(pyo.Objective, active=True))
    bound = results.problem.lower_bound if goal.is_minimizing() else results.problem.upper_bound
    bound = bound if isinstance(bound, int | float) else None
    if not len(results.solution) or ended == pyo.TerminationCondition.intermediateNonInteger:
        return Solution(Status.UNKNOWN, bound=bound)
    results.solver.status = pyo.SolverStatus.ok  # Pyomo refuses to load from a run that a limit stopped
    model.solutions.load_from(results)
    status = Status.OPTIMAL if ended == pyo.TerminationCondition.optimal else Status.FEASIBLE
    return Solution(status, objective=pyo.value(goal), bound=bound)
