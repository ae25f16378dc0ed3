"""Measures or estimates the time and workspace of each operator. One case at a time, so that timings are clean."""

from typing import Any

from lowtide.core.costs import estimate
from lowtide.core.files import write_costs
from stages.common import Done, Record, model_argument, params, read_records, refusing, require_device, run_stage, whole

_KNOWN: dict[Any, Any] = {}
"""Measurements that this model's cases share."""


def measure(record: Record) -> Done:
    graph, device, chosen = record.graph(), params()["device"], params()["profile"]
    if chosen["costs"] == "estimate":
        costs = estimate(graph, device)
    else:
        require_device()
        from lowtide.measure.profile import Settings, profile

        settings = Settings(device, whole(chosen["threads"]), int(chosen["warm_up"]), int(chosen["repeats"]))
        costs = profile(graph, settings, known=_KNOWN)
    write_costs(record.path("profile"), costs)
    return Done(f"{costs.total_s:.3g} s a step, {costs.basis}")


if __name__ == "__main__":
    with refusing():
        run_stage("profile", read_records("load", model_argument()), measure, jobs=1)
