"""What the three solver stages share. None of them needs the profiled device."""

from dataclasses import replace

from lowtide.core.plan import Plan
from lowtide.solve.limits import Limits
from stages.schema import settings


def limits() -> Limits:
    """For one solve."""
    solver = settings().solver
    return replace(Limits.after(solver.timeout, solver.name), seed=solver.seed, only_ilps=solver.method == "ilp")


def times_of(plan: Plan, total_s: float | None = None) -> list[float | None]:
    return [*(solve.elapsed_s for solve in plan.solves), total_s]
