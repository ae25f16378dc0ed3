"""Real memory and time of planned steps, beside eager and hand-written checkpointing. Linux only.

    python benchmarks/runtime.py [resnet50 mobilenet gpt2 growth]

The rows are those of `lowtide compare`, whose method docs/reference/compare.md describes. Memory is the larger
of the cold and the warm peak, and time is the mean of two steady steps.
"""

import ctypes.util
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import lowtide
from lowtide.analysis.compare import CompareSettings, Method, compare_case
from lowtide.device.resident import resident_bytes
from lowtide.measure.profile import hardware
from lowtide.zoo.build import build
from lowtide.zoo.spec import Case, find_spec

MIB = 2**20
CASES = {
    "resnet50": Case(batch_size=16),
    "mobilenet": Case(batch_size=16),
    "gpt2": Case(batch_size=2, seq_len=512, optimizer="adamw"),
}
KEEP_PAGES = "dirty_decay_ms:-1,muzzy_decay_ms:-1,oversize_threshold:0"


def methods_for(case: Case) -> list[Method]:
    methods = [Method("eager", "eager")]
    if jemalloc := ctypes.util.find_library("jemalloc"):
        environment = {"LD_PRELOAD": jemalloc, "MALLOC_CONF": KEEP_PAGES}
        methods.append(Method("eager", "eager, jemalloc", environment=environment))
    methods += [
        Method("checkpoint", "peer"),
        Method("lowtide", "no budget"),
        Method("lowtide", "the peer's memory", {"budget": "checkpoint"}),
        Method("lowtide", '`"min"`', {"budget": "min"}),
    ]
    if case.optimizer != "sgd":  # there is optimizer state to spill
        methods.append(Method("lowtide", '`"min"`, spills', {"budget": "min", "spill": True}))
    return methods


def compare(name: str) -> None:
    for row in compare_case(find_spec(name), CASES[name], methods_for(CASES[name]), CompareSettings(steps=2)).rows:
        if row.status != "ok":
            print(f"| {name} | {row.label} | {row.status}: {row.cause} | | |")
            continue
        peak_bytes = max(row.cold_peak_bytes, row.warm_peak_bytes)
        promise = f"{row.promised_peak_bytes / MIB:.0f}" if row.promised_peak_bytes else ""
        print(f"| {name} | {row.label} | {peak_bytes / MIB:.0f} | {promise} | {row.step_s:.2f} |")


def median_s(step: Callable[[], Any], count: int) -> float:
    times_s = []
    for _ in range(count):
        start_s = time.perf_counter()
        step()
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s)


def growth() -> None:
    work = build(find_spec("transformer"), Case(optimizer="adam"))
    soak = partial(lowtide.optimize(work.step, *work.state, budget="min", spill=True), *work.args, **work.kwargs)
    median_s(soak, 20)
    before_bytes = resident_bytes()
    median_s(soak, 500)
    print(
        f"500 steps with recomputation and spills grew the process by {(resident_bytes() - before_bytes) // 1024} KiB."
    )


def main() -> None:
    chosen = sys.argv[1:] or [*CASES, "growth"]
    print(f"{hardware()}\n\n| Model | Method | Measured MiB | Promised MiB | Step, s |\n|---|---|--:|--:|--:|")
    for name in chosen:
        growth() if name == "growth" else compare(name)


if __name__ == "__main__":
    main()
