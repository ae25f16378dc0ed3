"""A sweep's point as reports keep it. It stands apart from the page, so that a solver stage does not depend on that."""

from lowtide.planning.sweep import Point
from lowtide.report.case import LEVERS, Tradeoff, last_solve


def tradeoff(lever: str, point: Point) -> Tradeoff:
    plan = point.outcome.plan
    figures = plan.peak_bytes, plan.promise_bytes, plan.overhead, point.elapsed_s, last_solve(plan, *LEVERS)
    return Tradeoff(lever, point.saving, point.reached, not point.outcome.fits, *figures, plan.cut_short)
