"""Runs stored plans beside eager on real weights, in a fresh process, and compares bits, peak and time."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lowtide.capture import private
from lowtide.capture.step import capture
from lowtide.core import files
from lowtide.core.budget import format_bytes
from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan
from lowtide.device.arena import arena
from lowtide.measure import resident
from lowtide.runtime.program import Program
from lowtide.runtime.signature import Call
from lowtide.zoo.build import Workload, build
from lowtide.zoo.load import load
from lowtide.zoo.spec import Case, ModelSpec

STEPS = 2
"""The first makes optimizer state and faults pages in; the last is timed."""


@dataclass(frozen=True)
class Verdict:
    status: str
    """`SUCCESS` (the same bits as eager), `FAIL` or `not run`."""
    reason: str = ""
    measured_peak_bytes: int | None = None
    promised_peak_bytes: int | None = None
    measured_time_s: float | None = None
    predicted_time_s: float | None = None


def verify(
    spec: ModelSpec, case: Case, graph: Graph, costs: Costs, plans: dict[str, Plan], max_bytes: float, max_step_s: float
) -> dict[str, Verdict]:
    """A plan is not run if eager needs more than `max_bytes`, or if its step is predicted to exceed `max_step_s`."""
    reasons = {name: _why_not(plan, costs, max_bytes, max_step_s) for name, plan in plans.items()}
    runnable = [name for name, reason in reasons.items() if not reason]
    found = dict(zip(runnable, _in_fresh_process(spec, case, graph, costs, [plans[n] for n in runnable]), strict=True))
    return {
        name: Verdict(
            **found.get(name, {"status": "not run", "reason": reasons[name]}),
            promised_peak_bytes=plan.promise_bytes,
            predicted_time_s=plan.time_s,
        )
        for name, plan in plans.items()
    }


def _why_not(plan: Plan, costs: Costs, max_bytes: float, max_step_s: float) -> str:
    if costs.device != "cpu" or not resident.is_supported():
        return "plans are verified on the CPU, under Linux"
    if plan.eager_peak_bytes > max_bytes:
        return f"eager needs {format_bytes(plan.eager_peak_bytes)}, over the limit of {format_bytes(max_bytes)}"
    return f"a step takes about {plan.time_s:.1f} s, over the limit of {max_step_s:g} s" * (plan.time_s > max_step_s)


def _in_fresh_process(spec: ModelSpec, case: Case, graph: Graph, costs: Costs, plans: list[Plan]) -> list[dict]:
    if not plans:
        return []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files.write_graph(folder / "graph.json", graph)
        files.write_costs(folder / "profile.json", costs)
        for number, plan in enumerate(plans):
            files.write_plan(folder / f"{number}.plan.json", graph, costs, plan)
        files.write_text(folder / "job.json", json.dumps([asdict(spec), asdict(case), len(plans)]))
        environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run([sys.executable, "-m", __name__, name], capture_output=True, text=True, env=environment)
        cause = (done.stderr.strip().splitlines() or [f"the process ended with status {done.returncode}"])[-1]
        answers = [folder / f"{number}.verdict.json" for number in range(len(plans))]
        return [files.read_json(path) if path.exists() else {"status": "FAIL", "reason": cause} for path in answers]


def _run_job(folder: Path) -> None:
    spec_fields, case_fields, count = files.read_json(folder / "job.json")
    spec, case = ModelSpec(**spec_fields), Case(**case_fields)
    graph = files.read_graph(folder / "graph.json")
    costs = files.read_costs(folder / "profile.json", graph)
    load(spec, case)  # so that what capture imports is resident before anything is measured
    expected, _, _ = _train(spec, case, lambda work: partial(work.step, *work.args, **work.kwargs))
    for number in range(count):
        plan = files.read_plan(folder / f"{number}.plan.json", graph)
        bits, peak_bytes, time_s = _train(spec, case, partial(_planned, costs, plan))
        verdict = (
            {"status": "SUCCESS"} if bits == expected else {"status": "FAIL", "reason": "the bits differ from eager's"}
        )
        measured = {"measured_peak_bytes": peak_bytes, "measured_time_s": time_s}
        files.write_text(folder / f"{number}.verdict.json", json.dumps(verdict | measured))


def _planned(costs: Costs, plan: Plan, work: Workload) -> Callable[[], Any]:
    recording, call = capture(work.step, work.state, work.args, work.kwargs), Call(work.args, work.kwargs)
    optimizers = [item for item in work.state if isinstance(item, torch.optim.Optimizer)]
    program = Program(recording, costs, plan, call, optimizers)
    return lambda: program(call, program.signature.bind(call))


def _train(spec: ModelSpec, case: Case, prepare: Callable[[Workload], Callable[[], Any]]) -> tuple[str, int, float]:
    """A digest of all results and state, the peak from before the model was built, and the last step's time."""
    if native := arena():
        native.release()
    meter, digest = resident.PeakMeter(), hashlib.sha256()

    def absorb(tree: Any) -> None:
        for leaf in private.tree_leaves(tree):
            if torch.is_tensor(leaf):
                digest.update(leaf.detach().contiguous().view(-1).view(torch.uint8).numpy().data)

    work = build(spec, case)
    meter.forget_peak()  # a constructor may hold copies of its layers
    step = prepare(work)
    torch.manual_seed(1)
    for _ in range(STEPS):
        start_s = time.perf_counter()
        result = step()
        time_s = time.perf_counter() - start_s
        absorb(result)
        del result
    peak_bytes = meter.peak_bytes
    absorb([[item.state_dict() for item in work.state], torch.get_rng_state()])
    return digest.hexdigest(), peak_bytes, time_s


if __name__ == "__main__":
    _run_job(Path(sys.argv[1]))
