"""The process that measures one method. Every method goes through the same calls, in the same order."""

import gc
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lowtide.analysis.compare.chunking import NoLanguageHead
from lowtide.analysis.compare.equality import Reference, final_state
from lowtide.analysis.compare.meters import Meter, meter_for
from lowtide.analysis.compare.methods import rehearse, wrap
from lowtide.analysis.compare.records import OK, Job
from lowtide.core.errors import InputError, LowtideError
from lowtide.core.extras import compiler_command
from lowtide.device.find import require_device
from lowtide.device.interface import is_out_of_memory
from lowtide.zoo.build import Workload, build


def measure(job: Job, work: Workload, meter: Meter) -> dict[str, Any]:
    """The fields of its row, and the hardware."""
    reference = Reference(Path(job.reference), job.leads)

    def timed(call: Callable[[], Any]) -> tuple[float, Any]:
        meter.device.synchronize()
        start_s = time.perf_counter()
        result = call()
        meter.device.synchronize()
        return time.perf_counter() - start_s, result

    setup_s, _ = timed(lambda: rehearse(job.method, job.case))
    torch.manual_seed(1)
    meter.start(work)
    wrapped = wrap(job.method, work)

    def step() -> Any:
        return wrapped.step(*work.args, **work.kwargs)

    first_call_s, result = timed(step)
    cold_peak_bytes = meter.peak_bytes
    reference.hold("first_result", result)
    del result
    meter.forget_peak()
    step()
    warm = {"warm_peak_bytes": meter.peak_bytes, "reserved_peak_bytes": meter.reserved_peak_bytes}

    meter.stop()
    gc.collect()  # or a full collection of what compiling left would land in one timed step
    step()
    times_s = [timed(step)[0] for _ in range(job.settings.steps - 1)]
    time_s, result = timed(step)
    times_s.append(time_s)
    reference.hold("last_result", result)
    del result
    reference.hold("state", final_state(work))

    step_s, equality, own = statistics.median(times_s), reference.figures(), wrapped.figures()
    notes, snapshot = [own.get("note"), equality.get("note")], None
    try:
        snapshot = job.snapshot and meter.snapshot(step, work, job.snapshot)
    except (LowtideError, OSError, RuntimeError) as error:
        notes.append(f"There is no snapshot: {failure(error)['cause']}.")
    return {
        "status": OK,
        "setup_s": setup_s,
        "first_call_s": first_call_s,
        "compile_s": max(0.0, first_call_s - step_s) if job.method.kind in ("compile", "lowtide") else None,
        "step_s": step_s,
        "step_stdev_s": statistics.stdev(times_s) if len(times_s) > 1 else None,
        "cold_peak_bytes": cold_peak_bytes,
        **warm,
        **equality,
        **own,
        "note": " ".join(filter(None, notes)),
        "snapshot": snapshot,
        "hardware": meter.device.hardware(),
    }


def failure(error: Exception) -> dict[str, str]:
    text = " ".join(str(error).split("\n\n")[0].split())
    cause = text if isinstance(error, LowtideError) else f"{type(error).__name__}: {text[:400]}".removesuffix(": ")
    if is_out_of_memory(error):
        return {"status": "out of memory", "cause": cause}
    if isinstance(error, NoLanguageHead):
        return {"status": "skipped", "cause": cause}
    if "No working C++ compiler" in text:
        cause = f"inductor needs a C++ compiler. Run: {compiler_command()}"
    return {"status": "failed", "cause": cause}


def answer(job: Job) -> dict[str, Any]:
    work = None
    try:
        if job.settings.threads:
            torch.set_num_threads(job.settings.threads)
        meter = meter_for(require_device(job.case.device))  # first: it decides where the weights are allocated
        work = build(job.spec, job.case)
        with warnings.catch_warnings(record=True) as caught:
            found = measure(job, work, meter)
    except Exception as error:  # noqa: BLE001 - a method may raise anything, and it becomes the row's cause
        found = failure(error)
        unusable = work is None and isinstance(error, InputError) and found["status"] == "failed"
        return {"refusal": str(error)} if unusable else found
    ours = dict.fromkeys(text for warning in caught if (text := str(warning.message)).startswith("lowtide"))
    return found | {"note": " ".join([found["note"], *ours]).strip()}
