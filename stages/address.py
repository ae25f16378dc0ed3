"""Places every tensor and workspace of each case's reordered plan in one arena."""

from dataclasses import replace

from lowtide.core.budget import format_bytes
from lowtide.formats.files import write_plan
from lowtide.solve.address import place
from stages.common import Done, Record, continue_from, cores, refusing
from stages.schema import settings
from stages.solving import limits, planned_costs, times_of


def solve(record: Record) -> Done:
    graph = record.graph()
    costs, ordered = planned_costs(record, graph), record.plan(graph, "reorder")
    plan = place(graph, costs, ordered, allowed := replace(limits(), address_gap=settings().address.gap))
    write_plan(record.path("address"), graph, costs, plan)
    summary = f"{format_bytes(plan.promise_bytes)}, {plan.fragmentation:.2%} of it gaps"
    return Done(summary, {"placed": True}, {"order": times_of(plan)}, allowed.account.was_stopped)


if __name__ == "__main__":
    with refusing():
        work = solve if settings().address.enabled else None
        continue_from("reorder", "address", work, cores())
