"""The one place that runs a Pyomo model.

A solver ends at its gap, or after as many iterations or nodes as its work pays for. It runs in a forked child, so that
the safety stop can end one that does neither; nothing that it had found is then used. Forking lets `build` be any
closure. Only the forking thread exists in the child, so `build` must not use torch or a thread pool.
"""

import importlib
import logging
import math
import os
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lowtide.child import Child, NoAnswer
from lowtide.core.errors import InputError, unknown
from lowtide.core.extras import install_command
from lowtide.solve.ilp.engines import Solution, Status, run
from lowtide.solve.limits import SAFETY_FACTOR, WORK_PER_S, Limits

__all__ = ["Solution", "Status", "require_solver", "size_unit", "solve", "to_units"]

GRACE_S = 5.0
"""The safety stop's margin for one model."""
MAX_UNITS = 10_000
_WHEELS = {"glpk": "swiglpk", "highs": "highspy"}
_PROGRAMS = ("cbc", "cplex", "cplex_direct", "gurobi", "gurobi_direct", "mosek", "scip", "xpress")
_MAKERS_WHEELS = {"cplex": "cplex", "gurobi": "gurobipy", "mosek": "mosek", "xpress": "xpress"}
_CONDA_PACKAGES = {"cbc": "coin-or-cbc", "scip": "scip"}


def size_unit(sizes_bytes: Iterable[int], total_bytes: int | None = None) -> int:
    """Bytes per integer unit, so that `total_bytes` (by default the sum) is at most about `MAX_UNITS` units.

    Solvers work in floats and give wrong answers on sizes in bytes. Where the sizes' common divisor is large
    enough, it is the unit and nothing is rounded.
    """
    sizes = [int(size) for size in sizes_bytes]
    divisor = math.gcd(*sizes) or 1
    total = sum(sizes) if total_bytes is None else total_bytes
    return divisor * max(1, -(-total // (divisor * MAX_UNITS)))


def to_units(size_bytes: int, unit_bytes: int) -> int:
    """Rounded up, so that what fits in units fits in bytes. A bound needs sizes rounded down instead."""
    return -(-int(size_bytes) // unit_bytes)


@cache
def require_solver(name: str) -> None:
    """Raise `InputError` unless this solver can run here."""
    if not hasattr(os, "fork"):
        raise InputError("the ILP solvers need a system with fork, such as Linux or macOS; run without a solver")
    if missing := [package for package in ("pyomo", _WHEELS.get(name)) if package and find_spec(package) is None]:
        raise InputError(f"solver {name!r} needs {' and '.join(missing)}. Run: {install_command(*missing)}")
    if name not in _WHEELS and not _pyomo_finds(name):
        if name in _PROGRAMS:
            raise InputError(f"solver {name!r} is not installed, or has no licence. {_way_to_get(name)}")
        raise unknown("or uninstalled solver", name, [*_WHEELS, *filter(_pyomo_finds, _PROGRAMS)])


def _way_to_get(name: str) -> str:
    if name in _CONDA_PACKAGES:
        return f"Choose highs, which pip installs. Or run: conda install -c conda-forge {_CONDA_PACKAGES[name]}"
    advice = "Its wheel serves the solver cplex_direct. " if name == "cplex" else ""
    return f"{advice}Run: {install_command(_MAKERS_WHEELS[name.removesuffix('_direct')])}"


def _pyomo_finds(name: str) -> bool:
    from pyomo.common.log import LoggingIntercept
    from pyomo.environ import SolverFactory

    with LoggingIntercept(module="pyomo", level=logging.WARNING):
        return name in SolverFactory and bool(SolverFactory(name).available(exception_flag=False))


def solve(build: Callable[[], Any], limits: Limits, gap: float, relax: bool = False) -> Solution:
    """Solve the `ConcreteModel` that `build` returns with `limits.solver`, to a relative `gap`.

    With `relax`, integer variables are continuous. An error in `build` or the solver is a `RuntimeError` here.
    """
    if limits.solver is None:
        raise ValueError("these limits name no solver")
    require_solver(limits.solver)
    if limits.expired:
        return Solution(Status.UNKNOWN)
    importlib.import_module("pyomo.environ")  # before the fork, so that only the first solve pays
    importlib.import_module(_WHEELS.get(limits.solver, "pyomo"))
    with (
        tempfile.TemporaryDirectory(prefix="lowtide-") as folder,
        Child(partial(_solved, build, limits, gap, relax, Path(folder)), [Path(folder)]) as child,
    ):
        try:
            answer: Solution | str = child.ask().answer(_safety_s(limits))
        except NoAnswer:  # the solver is late, crashed, or ran out of memory
            answer, limits.account.was_stopped = Solution(Status.UNKNOWN, work=limits.left), True
    if isinstance(answer, str):
        raise RuntimeError(f"the {limits.solver} model failed:\n{answer}")
    limits.spend(answer.work)
    if answer.status in (Status.FEASIBLE, Status.UNKNOWN):
        limits.note_cut()
    return answer


def _safety_s(limits: Limits) -> float:
    return min(SAFETY_FACTOR * limits.left / WORK_PER_S + GRACE_S, 1e6)


def _solved(build: Callable[[], Any], limits: Limits, gap: float, relax: bool, folder: Path) -> Solution | str:
    """Runs in the child. A solver that holds the GIL would not notice that the caller was killed, hence the alarm."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(math.ceil(_safety_s(limits)) + 2)
    try:
        return run(build(), limits, gap, relax, folder)
    except Exception:  # noqa: BLE001 - the parent raises it
        return traceback.format_exc()
