"""Measures or estimates the time and workspace of each operator. One case at a time, so that timings are clean."""

from typing import Any

from lowtide.core.costs import estimate
from lowtide.formats.files import write_costs
from stages.common import Done, Record, continue_from, refusing, require_device
from stages.schema import settings

_KNOWN: dict[Any, Any] = {}
"""Measurements that this model's cases share."""


def measure(record: Record) -> Done:
    graph, device, chosen = record.graph(), settings().device, settings().profile
    if chosen.costs == "estimate":
        costs, misrecorded = estimate(graph, device), []
    else:
        require_device()
        from lowtide.ir.calls import cost_key
        from lowtide.measure.profile import ProfileSettings, profile

        limits = chosen.max_operator_s, chosen.max_operator_bytes
        wanted = ProfileSettings(
            device, chosen.threads, chosen.warm_up, chosen.repeats, *limits, max_total_s=chosen.max_case_s
        )
        for key in [key for key, found in _KNOWN.items() if found.was_busy]:
            del _KNOWN[key]
        costs = profile(graph, wanted, known=_KNOWN)
        wrong = {key for key, found in _KNOWN.items() if found.real_results}
        misrecorded = sorted({each.target for each in graph.operators if cost_key(each.target, each.call) in wrong})
    write_costs(record.path("profile"), costs)
    return Done(f"{costs.total_s:.3g} s a step, {costs.basis}", {"misrecorded": misrecorded}, None, costs.was_busy)


if __name__ == "__main__":
    with refusing():
        continue_from("load", "profile", measure, jobs=1)
