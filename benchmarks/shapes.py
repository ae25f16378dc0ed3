"""Batches of many lengths under one budget: solves, time beside eager, and memory as the system sees it.

    python benchmarks/shapes.py

Each run has a process of its own, and starts with no stored plans. Linux only.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import lowtide
from lowtide.device.arena import trim_heap
from lowtide.formats.files import cache_folder

MIB, SETTLING_CALLS = 2**20, 8
SHUFFLED = random.Random(0).sample(range(96, 385), 32)
RUNS = {
    "32 shuffled lengths": SHUFFLED,
    "32 rising lengths": sorted(SHUFFLED),
    "4 lengths, in turn": [384, 370, 355, 340] * 6,
    "1 length": [384] * 24,
}
BUDGET_BYTES = 330 * MIB
"""Eager needs 423 MiB for the longest batch."""


def status_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def llama(layers: int, width: int) -> torch.nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": 43 * width // 16, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=1000, num_hidden_layers=layers, num_attention_heads=8, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def padded(rows: int, length: int) -> dict[str, torch.Tensor]:
    ids, mask = (
        torch.randint(1000, (rows, length)),
        torch.arange(length) < torch.randint(length // 2, length, (rows, 1)),
    )
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def make_step(model: torch.nn.Module, budget: int | None) -> Callable[..., Any]:
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch: dict[str, torch.Tensor]) -> None:
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return lowtide.optimize(step, model, optimizer, budget=budget, timeout=5) if budget else step


def loop(name: str, budget: int | None, layers: int = 4) -> dict[str, Any]:
    step, times_s = make_step(llama(layers, 512), budget), []
    for length in RUNS.get(name, [16]):
        batch, start_s = padded(4, length), time.perf_counter()
        step(batch)
        times_s.append(time.perf_counter() - start_s)
    return {"time_s": sum(times_s[SETTLING_CALLS:]), "solves": getattr(step, "solves", 0)}


def trainer(name: str, budget: int | None, layers: int = 4) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "report_to": []}
        settings = transformers.TrainingArguments(folder, per_device_train_batch_size=1, num_train_epochs=1, **quiet)
        lengths = SHUFFLED if name else [16]
        runner = transformers.Trainer(llama(layers, 512), settings, lambda rows: padded(4, rows[0]), lengths)
        step = budget and lowtide.attach(runner, budget=budget, timeout=5)
        return {"time_s": runner.train().metrics["train_runtime"], "solves": getattr(step, "solves", 0)}


def thousand(name: str, budget: int | None, layers: int = 1) -> dict[str, Any]:
    step, resident = make_step(llama(1, 32), 64 * MIB), []
    for length in random.Random(0).sample(range(16, 1016), 1000) if name else [16]:
        step(padded(1, length))
        resident.append(status_bytes("RssAnon"))
    return {"solves": step.solves, "resident": resident[249::250]}  # type: ignore[attr-defined]


def measure_here(kind: str, name: str, budget: int | None) -> None:
    run = {"loop": loop, "trainer": trainer, "thousand": thousand}[kind]
    run("", budget, layers=1)  # imports and compiled code
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS") - status_bytes("RssFile")
    found = run(name, budget)
    print(json.dumps(found | {"peak": status_bytes("VmHWM") - status_bytes("RssFile") - before, "before": before}))


def measure(kind: str, name: str, budget: int | None) -> dict[str, Any]:
    """Only a planned run gives freed blocks straight back, since that would slow eager."""
    with tempfile.TemporaryDirectory() as folder:
        for purpose in ("kernels", "allocator", "tracker"):
            Path(folder, purpose).symlink_to(cache_folder(purpose))
        own = {"LOWTIDE_CACHE": folder} | ({"MALLOC_MMAP_THRESHOLD_": "65536"} if budget else {})
        command = [sys.executable, __file__, json.dumps([kind, name, budget])]
        return json.loads(subprocess.check_output(command, env=os.environ | own, text=True).splitlines()[-1])


def main() -> None:
    print(
        f"| Batches | Solves | Time over eager's | Peak for a budget of {BUDGET_BYTES // MIB} MiB |\n|---|--:|--:|--:|"
    )
    for kind, name in [*(("loop", name) for name in RUNS), ("trainer", "32 shuffled lengths in a `Trainer`")]:
        ours, eager = measure(kind, name, BUDGET_BYTES), measure(kind, name, None)
        ratio = ours["time_s"] / eager["time_s"]
        print(f"| {name} | {ours['solves']} | {ratio:.2f} | {ours['peak'] / MIB:.0f} MiB |", flush=True)
    found = measure("thousand", "1,000 lengths", 1)
    growth = ", ".join(f"{(each - found['before']) / MIB:.0f}" for each in found["resident"])
    print(f"\n1,000 lengths of a tiny Llama: {found['solves']} solves, and {growth} MiB after each quarter")


if __name__ == "__main__":
    measure_here(*json.loads(sys.argv[1])) if sys.argv[1:] else main()
