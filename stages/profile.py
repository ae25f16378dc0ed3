"""Measures or estimates the time and workspace of each operator. One case at a time, so that timings are clean."""

from typing import Any

from lowtide.core.budget import parse_bytes
from lowtide.core.costs import estimate
from lowtide.formats.files import write_costs
from stages.common import (
    Done,
    Record,
    continue_from,
    params,
    refusing,
    require_device,
    whole,
)

_KNOWN: dict[Any, Any] = {}
"""Measurements that this model's cases share."""


def measure(record: Record) -> Done:
    graph, device, chosen = record.graph(), params()["device"], params()["profile"]
    if chosen["costs"] == "estimate":
        costs, misrecorded = estimate(graph, device), []
    else:
        require_device()
        from lowtide.ir.calls import cost_key
        from lowtide.measure.profile import ProfileSettings, profile

        counts = whole(chosen["threads"]), int(chosen["warm_up"]), int(chosen["repeats"])
        max_bytes = parse_bytes(chosen["max_operator_bytes"], "profile.max_operator_bytes")
        settings = ProfileSettings(
            device, *counts, chosen["max_operator_s"], max_bytes, max_total_s=chosen["max_case_s"]
        )
        costs = profile(graph, settings, known=_KNOWN)
        wrong = {key for key, found in _KNOWN.items() if found.real_results}
        misrecorded = sorted({each.target for each in graph.operators if cost_key(each.target, each.call) in wrong})
    write_costs(record.path("profile"), costs)
    return Done(f"{costs.total_s:.3g} s a step, {costs.basis}", {"misrecorded": misrecorded})


if __name__ == "__main__":
    with refusing():
        continue_from("load", "profile", measure, jobs=1)
