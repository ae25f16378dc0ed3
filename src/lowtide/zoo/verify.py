"""Runs stored plans beside eager on real weights, in a fresh process, and compares bits, peak and time."""

import hashlib
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lowtide import private
from lowtide.child import Child, NoAnswer
from lowtide.core.budget import Budget, format_bytes
from lowtide.core.check import check
from lowtide.core.costs import Costs
from lowtide.core.errors import PlanError
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan
from lowtide.device import resident
from lowtide.device.find import require_device
from lowtide.formats import files
from lowtide.measure.allocator import allocator_figures
from lowtide.planning.options import Options
from lowtide.planning.plan_files import read_outcome
from lowtide.planning.planner import CallPart, Planner
from lowtide.planning.profiler import LiveCall
from lowtide.planning.request import Outcome
from lowtide.planning.tiling import tester_within
from lowtide.report.case import Verification
from lowtide.rewrite.recipes import applied
from lowtide.runtime.step import PlannedStep
from lowtide.zoo.build import Workload, build
from lowtide.zoo.load import load
from lowtide.zoo.spec import Case, ModelSpec

STEPS = 2
"""The first makes optimizer state and faults pages in; the last is timed."""
EAGER = "eager"
_CPU_BYTES = 2**30
_GPU_SHARE = 0.7

Prepare = Callable[[Workload], Callable[[], Any]]


@dataclass(frozen=True)
class VerifySettings:
    max_bytes: float | None = None
    """No plan is run if eager needs more. By default 1 GiB on the CPU, and most of a GPU's memory."""
    max_step_s: float = 0.5
    allocator: bool = False
    """Also follow PyTorch's allocator through a step."""


def verify(
    spec: ModelSpec, case: Case, outcomes: dict[str, Outcome], settings: VerifySettings
) -> tuple[dict[str, Verification], dict[str, dict[str, float]]]:
    """How each plan fared; and the allocator's figures by the name of a plan or `EAGER`, where they were asked for."""
    plans = {name: outcome.plan for name, outcome in outcomes.items()}
    reasons = {name: _why_not(plan, case, settings) for name, plan in plans.items()}
    runnable = {name: outcome for name, outcome in outcomes.items() if not reasons[name]}
    found = _in_fresh_process(spec, case, runnable, settings.allocator) if runnable else {}
    allocator = {name: answer.pop("allocator") for name, answer in found.items() if "allocator" in answer}
    runs = {
        name: Verification(
            **found.get(name, {"status": "not run", "reason": reasons[name]}),
            promised_peak_bytes=plan.promise_bytes,
            predicted_time_s=plan.time_s,
        )
        for name, plan in plans.items()
    }
    return runs, allocator


def _why_not(plan: Plan, case: Case, settings: VerifySettings) -> str:
    if case.shard or (case.ranks > 1 and case.mode == "train"):
        return f"the plan is for one of {case.ranks} ranks, and cannot run alone"
    if case.device == "cpu" and not resident.is_supported():
        return "peaks on the CPU are measured only under Linux"
    max_bytes = settings.max_bytes or (
        _CPU_BYTES if case.device == "cpu" else _GPU_SHARE * require_device(case.device).memory_bytes()
    )
    if plan.eager_peak_bytes > max_bytes:
        return f"eager needs {format_bytes(plan.eager_peak_bytes)}, over the limit of {format_bytes(max_bytes)}"
    if plan.eager_time_s > settings.max_step_s:
        return f"eager's step takes about {plan.eager_time_s:.1f} s, over the limit of {settings.max_step_s:g} s"
    return ""


def _in_fresh_process(
    spec: ModelSpec, case: Case, outcomes: dict[str, Outcome], allocator: bool
) -> dict[str, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, outcome in outcomes.items():
            apart = outcome.ungrouped or outcome
            files.write_graph(folder / f"{name}.graph.json", apart.graph)
            files.write_costs(folder / f"{name}.profile.json", apart.costs)
            files.write_plan(folder / f"{name}.plan.json", outcome.graph, outcome.costs, outcome.plan)
        job = partial(_run_job, folder, spec, case, list(outcomes), allocator)
        cause = "its process gave no answer"
        with Child(job, [folder], {"MALLOC_MMAP_THRESHOLD_": "65536"}) as child:
            try:
                child.ask().answer()
            except NoAnswer as failure:  # the plans that ran before it keep their answers
                cause = str(failure)
        answers = {name: folder / f"{name}.answer.json" for name in (EAGER, *outcomes)}
        return {
            name: files.read_json(path) if path.exists() else {"status": "FAIL", "reason": cause}
            for name, path in answers.items()
        }


def _run_job(folder: Path, spec: ModelSpec, case: Case, names: list[str], allocator: bool) -> None:
    def answer(name: str, prepare: Prepare, found: dict[str, Any]) -> None:
        if allocator:
            found["allocator"] = asdict(allocator_figures(prepare(build(spec, case)), case.device))
        files.write_text(folder / f"{name}.answer.json", json.dumps(found))

    load(spec, case)  # so that what capture imports is resident before anything is measured
    expected = _train(spec, case, _eager)[0]
    answer(EAGER, _eager, {})
    for name in names:
        graph = files.read_graph(folder / f"{name}.graph.json")
        costs = files.read_costs(folder / f"{name}.profile.json", graph)
        planned = partial(_planned, costs, folder / f"{name}.plan.json")
        del graph
        try:
            bits, peak_bytes, time_s = _train(spec, case, planned)
        except _FailedTrial:
            answer(name, _eager, {"status": "not run", "reason": "its tiles would not keep the bits on this machine"})
            continue
        if bits == expected:
            verdict = {"status": "SUCCESS"}
        elif _train(spec, case, _eager)[0] == expected:
            verdict = {"status": "FAIL", "reason": "the bits differ from eager's"}
        else:
            verdict = {"status": "not run", "reason": "bits were not compared, since eager does not repeat its own"}
        answer(name, planned, verdict | {"measured_peak_bytes": peak_bytes, "measured_time_s": time_s})


def _eager(work: Workload) -> Callable[[], Any]:
    return partial(work.step, *work.args, **work.kwargs)


def _planned(costs: Costs, path: Path, work: Workload) -> Callable[[], Any]:
    step = PlannedStep(work.step, work.state, _StoredPlan(costs, path))
    return partial(step, *work.args, **work.kwargs)


class _FailedTrial(PlanError):
    """`optimize` would choose other tiles here."""


class _StoredPlan(Planner):
    """Its graph is made again from the real step's, whose calls know where their sizes come from."""

    def __init__(self, costs: Costs, path: Path) -> None:
        """The costs are for the graph in tiles, before its updates are merged."""
        super().__init__(Options(Budget()))
        self._stored_costs, self._path = costs, path
        figures = files.read_document(path, "plan")
        self._promise_bytes = figures.get("arena_peak_bytes") or figures["peak_bytes"]

    def plan(self, graph: Graph, part: CallPart, call: LiveCall, difference: str = "") -> Outcome:
        tiling, _ = files.read_rewrites(self._path)
        rewritten = (
            applied(graph, tiling, tester_within(self._promise_bytes - graph.resident_bytes)) if tiling else graph
        )
        if rewritten is None:
            raise _FailedTrial
        if rewritten.digest != self._stored_costs.graph_digest:
            raise PlanError("with real weights the step has another graph than the stored one")
        outcome = read_outcome(self._path, rewritten, self._stored_costs)
        check(outcome.graph, outcome.plan, outcome.costs)
        return outcome


def _train(spec: ModelSpec, case: Case, prepare: Prepare) -> tuple[str, int, float]:
    """A digest of all results and state, the peak from before the model was built, and the last step's time."""
    device = require_device(case.device)
    if native := device.arena():
        native.release()
    meter, digest = device.peak_meter(), hashlib.sha256()

    def absorb(tree: Any) -> None:
        for leaf in private.tree_leaves(tree):
            if torch.is_tensor(leaf):
                digest.update(leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        work = build(spec, case)
        meter.forget_peak()  # a constructor may hold copies of its layers
        step = prepare(work)
        torch.manual_seed(1)
        for _ in range(STEPS):
            start_s = time.perf_counter()
            result = step()
            device.synchronize()
            time_s = time.perf_counter() - start_s
            absorb(result)
            del result
    peak_bytes = meter.peak_bytes
    absorb([[item.state_dict() for item in work.state], [generator.get_state() for generator in device.generators()]])
    return digest.hexdigest(), peak_bytes, time_s
