"""A plan in the Chrome trace event format, which Perfetto opens. Its times are predicted, not recorded."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Action, Plan
from lowtide.formats.files import write_text
from lowtide.report.timeline import KINDS, RECOMPUTED, Timeline, plan_timeline

TRACKS = ("operators", "recomputations", "spills", "fetches")

Event = dict[str, Any]


def write_trace(path: Path, graph: Graph, costs: Costs, plan: Plan) -> None:
    write_text(path, json.dumps(trace(graph, costs, plan)) + "\n")


def trace(graph: Graph, costs: Costs, plan: Plan) -> dict[str, Any]:
    timeline, abstract = plan_timeline(graph, costs, plan), graph.alignment_bytes is None
    total = float(timeline.edges_s[-1])
    # A node-link graph's times have no unit: the power of ten is chosen that makes its step last 1 to 10 s.
    unit_ns = 10.0 ** (9 - math.floor(math.log10(total))) if abstract and total > 1e-100 else 1e9
    basis = "simulated from the graph's own costs" if abstract else f"simulated from {costs.basis} costs"
    events = [_about("process_name", 0, name=f"{graph.name or 'the step'} ({basis})")]
    for thread, track in enumerate(TRACKS, 1):
        events += [_about("thread_name", thread, name=track), _about("thread_sort_index", thread, sort_index=thread)]
    free_ns = dict.fromkeys(TRACKS, 0)
    for track, start_s, time_s, event in _slices(graph, costs, timeline):
        # Whole nanoseconds, so that rounding never makes two slices of a track overlap.
        start_ns = max(free_ns[track], round(start_s * unit_ns))
        free_ns[track] = max(start_ns, round((start_s + time_s) * unit_ns))
        times = {"ts": start_ns / 1e3, "dur": (free_ns[track] - start_ns) / 1e3}
        events.append(event | times | {"ph": "X", "pid": 1, "tid": TRACKS.index(track) + 1})
    events += _counters(timeline, unit_ns)
    figures = {"basis": basis, "peak_bytes": plan.peak_bytes, "eager_peak_bytes": plan.eager_peak_bytes}
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": figures}


def _about(what: str, thread: int, **args: Any) -> Event:
    return {"name": what, "ph": "M", "pid": 1, "tid": thread, "args": args}


def _slices(graph: Graph, costs: Costs, timeline: Timeline) -> Iterator[tuple[str, float, float, Event]]:
    """(track, start, time, event) for each instruction.

    Transfers queue on one engine for each direction, and a reader waits for its fetch.
    """
    engines_s, arrivals_s = dict.fromkeys(TRACKS, 0.0), dict[int, float]()
    for moment, (instruction, activity) in enumerate(zip(timeline.instructions, timeline.activities, strict=True)):
        start_s, faults_s = float(timeline.edges_s[moment]), float(timeline.faults_s[moment])
        args: dict[str, Any] = {"step": moment} | ({"page_faults_s": faults_s} if faults_s else {})
        if instruction.action is Action.RUN:
            operator, cost = graph.operators[instruction.index], costs.operators[instruction.index]
            start_s = max([start_s, *(arrivals_s.pop(value, 0.0) for value in operator.reads)])
            track, time_s = ("recomputations", cost.rerun_s) if activity == RECOMPUTED else ("operators", cost.time_s)
            name = operator.target or str(operator.name)
            args |= {
                "operator": operator.name,
                "module": operator.module,
                "workspace_bytes": instruction.workspace_bytes,
            }
            args["result_bytes"] = sum(graph.sizes_bytes[value] for value in operator.makes)
        else:
            storage, spilling = graph.storages[graph.values[instruction.index]], instruction.action is Action.SPILL
            track = "spills" if spilling else "fetches"
            start_s = max(start_s, engines_s[track])
            time_s = (costs.transfers.spill_s if spilling else costs.transfers.fetch_s)(storage.size_bytes)
            engines_s[track] = start_s + time_s + faults_s
            if not spilling:
                arrivals_s[instruction.index] = engines_s[track]
            name = f"{instruction.action} {storage.name or storage.role}"
            args |= {"value": instruction.index, "size_bytes": storage.size_bytes}
        yield track, start_s, time_s + faults_s, {"name": name, "cat": activity, "args": args}


def _counters(timeline: Timeline, unit_ns: float) -> Iterator[Event]:
    edges_s, before = timeline.edges_s.tolist(), None
    for start_s, sizes in zip([0.0, *edges_s], timeline.live_bytes.T.tolist(), strict=True):
        if sizes != before:
            common = {"ph": "C", "pid": 1, "ts": round(start_s * unit_ns) / 1e3}
            yield common | {"name": "live bytes", "args": {"total": sum(sizes)}}
            yield common | {"name": "live bytes by kind", "args": dict(zip(KINDS, sizes, strict=True))}
        before = sizes
