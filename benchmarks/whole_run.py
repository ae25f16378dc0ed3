"""A Trainer's whole run with evaluation: the peak as the system sees it, and evaluation's time beside eager's.

    python benchmarks/whole_run.py

Each run has a process of its own, in which freed memory goes straight back to the system. Linux only.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import transformers
from shapes import MIB, llama
from tables import markdown

import lowtide
from lowtide.device.resident import PeakMeter

CASES = {
    "With ample room": (1000, 512 * MIB),
    "Planned, with no tiles": (1000, 88 * MIB),
    "Logits in tiles": (32_000, 192 * MIB),
}
"""The vocabulary, and the budget."""
LENGTH, ROUNDS = 384, 5


def trainer_of(folder: str, words: int, length: int) -> transformers.Trainer:
    transformers.set_seed(0)
    model = llama(4, 256)
    model.resize_token_embeddings(words, mean_resizing=False)
    model.requires_grad_(False).model.layers.requires_grad_(True)
    rows = [dict.fromkeys(("input_ids", "labels"), ids) for ids in torch.randint(words, (32, length))]
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    sizes = {"max_steps": 4, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 8}
    settings = transformers.TrainingArguments(folder, eval_strategy="steps", eval_steps=2, **quiet, **sizes)
    trainer = transformers.Trainer(model, settings, None, rows, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def peak(words: int, budget_bytes: int) -> float:
    """Without a budget, eager's."""
    with tempfile.TemporaryDirectory() as folder:
        lowtide.attach(warm := trainer_of(folder, 1000, 16), "min", timeout=1)  # imports and compiled code
        warm.train()
        del warm
        meter, trainer = PeakMeter(), trainer_of(folder, words, LENGTH)
        if budget_bytes:
            lowtide.attach(trainer, budget_bytes, timeout=3)
        trainer.train()
        return meter.peak_bytes / MIB


def time_ratio(words: int, budget_bytes: int) -> float:
    """Of later evaluations. The two trainers take turns."""
    with tempfile.TemporaryDirectory() as folder:
        ours, eager = (trainer_of(folder, words, LENGTH) for _ in range(2))
        step = lowtide.attach(ours, budget_bytes, timeout=3)
        ours.train()
        ratios = [_seconds(ours) / _seconds(eager) for _ in range(ROUNDS)]
        print(str(step).splitlines()[-1], file=sys.stderr)
        return statistics.median(ratios)


def _seconds(trainer: transformers.Trainer) -> float:
    start_s = time.perf_counter()
    trainer.evaluate()
    return time.perf_counter() - start_s


def alone(name: str, *args: int) -> float:
    tight = {"MALLOC_MMAP_THRESHOLD_": "65536"} if name == "peak" else {}
    command = [sys.executable, __file__, name, json.dumps(args)]
    return float(subprocess.run(command, env=os.environ | tight, check=True, stdout=subprocess.PIPE).stdout.split()[-1])


if __name__ == "__main__" and len(sys.argv) > 1:
    print(globals()[sys.argv[1]](*json.loads(sys.argv[2])))
elif __name__ == "__main__":
    table = [("Evaluation", "Eager's peak, MiB", "Budget", "lowtide's peak", "Evaluation's time over eager's")]
    for name, (words, budget_bytes) in CASES.items():
        peaks = alone("peak", words, 0), budget_bytes / MIB, alone("peak", words, budget_bytes)
        table.append((name, *(f"{each:.0f}" for each in peaks), f"{alone('time_ratio', words, budget_bytes):.2f}"))
    print(markdown(table), end="")
