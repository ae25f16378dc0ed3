"""The settings that the three solver stages share. None of them imports torch, or needs the profiled device."""

from dataclasses import replace

from lowtide.solve.limits import Limits
from stages.schema import settings


def limits() -> Limits:
    """For one solve, starting now."""
    solver = settings().solver
    return replace(Limits.after(solver.timeout, solver.name), seed=solver.seed)
