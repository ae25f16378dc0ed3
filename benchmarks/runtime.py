"""Real memory and time of planned steps, beside eager and hand-written checkpointing. Linux only.

    python benchmarks/runtime.py [resnet50 mobilenet gpt2 overhead]

Memory is the rise of the process's peak resident size from before the model is built to after its third step. Time
is the mean of the last two. Each method runs in a fresh process.
The peer checkpoints every block and runs the optimizer inside backward.
"""

import ctypes.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.measure.profile import hardware
from lowtide.measure.resident import PeakMeter, resident_bytes
from lowtide.zoo.build import build
from lowtide.zoo.spec import Case, find_spec

MIB = 2**20
CASES = {
    "resnet50": Case(batch_size=16),
    "mobilenet": Case(batch_size=16),
    "gpt2": Case(batch_size=2, seq_len=512, optimizer="adamw"),
}
BLOCKS = ("Bottleneck", "InvertedResidual", "GPT2Block")
TO_SYSTEM = {"MALLOC_MMAP_THRESHOLD_": "65536"}
KEEP_PAGES = "dirty_decay_ms:-1,muzzy_decay_ms:-1,oversize_threshold:0"


def make_step(name: str, case: Case, method: str | dict[str, Any]) -> tuple[Callable[[], Any], Any]:
    """The step with its batch bound, and the planned step if there is one."""
    work = build(find_spec(name), case)
    model, optimizer = work.state
    if method == "peer":
        for block in (module for module in model.modules() if type(module).__name__ in BLOCKS):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        for parameter in model.parameters():
            own = type(optimizer)([parameter], lr=optimizer.defaults["lr"])
            parameter.register_post_accumulate_grad_hook(lambda _, own=own: own.step() or own.zero_grad())
    step = work.step if isinstance(method, str) else lowtide.optimize(work.step, model, optimizer, **method)
    return partial(step, *work.args, **work.kwargs), None if isinstance(method, str) else step


def median_s(step: Callable[[], Any], count: int) -> float:
    times_s = []
    for _ in range(count):
        start_s = time.perf_counter()
        step()
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s)


def measure_here(name: str, method: str | dict[str, Any]) -> list[float | None]:
    if TO_SYSTEM.keys() <= os.environ.keys():  # memory is measured: load the libraries and the compiled code first
        build(find_spec(name), CASES[name], weights=False)
        warming = method if isinstance(method, str) else {"budget": "min", "timeout": 1}
        make_step("resnet18", Case(batch_size=2), warming)[0]()
    meter = PeakMeter()
    step, planned = make_step(name, CASES[name], method)
    step()
    time_s = median_s(step, 2)
    return [meter.peak_bytes, planned and planned.plan.arena_peak_bytes, time_s]


def measure(name: str, method: str | dict[str, Any], **environment: str) -> list[Any]:
    command = [sys.executable, __file__, "--here", json.dumps([name, method])]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def compare(name: str) -> None:
    def row(label: str, method: str | dict[str, Any]) -> int:
        peak, promise, time_s = measure(name, method, **TO_SYSTEM)
        if isinstance(method, str):  # that setting would slow them down unfairly
            *_, time_s = measure(name, method)
        print(f"| {name} | {label} | {peak / MIB:.0f} | {f'{promise / MIB:.0f}' if promise else ''} | {time_s:.2f} |")
        return peak

    row("eager", "eager")
    if jemalloc := ctypes.util.find_library("jemalloc"):
        *_, time_s = measure(name, "eager", LD_PRELOAD=jemalloc, MALLOC_CONF=KEEP_PAGES)
        print(f"| {name} | eager, jemalloc | | | {time_s:.2f} |")
    peer_bytes = row("peer", "peer")
    row("no budget", {})
    row("the peer's memory", {"budget": peer_bytes})
    row('`"min"`', {"budget": "min"})
    if CASES[name].optimizer != "sgd":  # there is optimizer state to spill
        row('`"min"`, spills', {"budget": "min", "spill": True})


def overhead() -> None:
    """What a call costs beyond its kernels, guards included, on a network whose kernels do almost nothing."""
    layers = 300
    model, x = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(4, 4), nn.GELU()))), torch.ones(2, 4)
    weights = [(layer.bias.detach(), layer.weight.detach().t()) for layer in model[::2]]

    def kernels() -> None:
        hidden = x
        for bias, weight in weights:
            hidden = functional.gelu(torch.addmm(bias, hidden, weight))

    step = partial(lowtide.optimize(model), x)
    added_s = median_s(step, 200) - median_s(kernels, 200)
    print(f"The executor adds {added_s / (2 * layers) * 1e6:.1f} µs an operator to the bare kernels.")

    soak, _ = make_step("transformer", Case(optimizer="adam"), {"budget": "min", "spill": True})
    median_s(soak, 20)
    before_bytes = resident_bytes()
    median_s(soak, 500)
    print(
        f"500 steps with recomputation and spills grew the process by {(resident_bytes() - before_bytes) // 1024} KiB."
    )


def main() -> None:
    if sys.argv[1:2] == ["--here"]:
        print(json.dumps(measure_here(*json.loads(sys.argv[2]))))
        return
    chosen = sys.argv[1:] or [*CASES, "overhead"]
    print(f"{hardware()}\n\n| Model | Method | Measured MiB | Promised MiB | Step, s |\n|---|---|--:|--:|--:|")
    for name in chosen:
        overhead() if name == "overhead" else compare(name)


if __name__ == "__main__":
    main()
