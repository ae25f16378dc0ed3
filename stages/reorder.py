"""Finds each case's order with the lowest peak, and its bound. Switched off, it passes on eager's order."""

from dataclasses import replace

from lowtide.core.budget import format_bytes
from lowtide.core.simulate import eager_plan
from lowtide.formats.files import write_plan
from lowtide.solve.order import reorder
from stages.common import Done, Record, continue_from, cores, refusing
from stages.schema import settings
from stages.solving import limits, planned_costs, times_of


def solve(record: Record) -> Done:
    graph, chosen = record.graph(), settings().reorder
    costs, allowed = planned_costs(record, graph), replace(limits(), order_gap=chosen.gap)
    plan = reorder(graph, costs, allowed) if chosen.enabled else eager_plan(graph, costs)
    write_plan(record.path("reorder"), graph, costs, plan)
    proof = "".join(f", within {solved.gap:.2%} of the bound" for solved in plan.solves)
    summary = f"{format_bytes(plan.eager_peak_bytes)} to {format_bytes(plan.peak_bytes)}{proof}"
    return Done(summary, None, {"order": times_of(plan)}, allowed.account.was_stopped)


if __name__ == "__main__":
    with refusing():
        continue_from("profile", "reorder", solve, cores())
