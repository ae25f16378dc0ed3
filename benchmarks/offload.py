"""Training whose state is ten times the budget, beside eager and a peer written by hand: real peak, time and bits.

    python benchmarks/offload.py

Each peak is from a process of its own, and counts from before the model is loaded. The steps take turns for the times.
"""

import json
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from functools import partial

import torch
import transformers
from shapes import MIB, llama
from tables import markdown
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.device.files import drop_file_pages
from lowtide.device.resident import PeakMeter

METHODS = {"Eager": None, "By hand": None, "lowtide, in 128 MiB": 128 * MIB, 'lowtide, `"min"`': "min"}
Step = Callable[[torch.Tensor], None]


class InFiles:
    """One weight with its gradient and AdamW's state, in a mapping whose pages go back after each use."""

    def __init__(self, weight: nn.Parameter) -> None:
        with tempfile.TemporaryFile() as file:
            file.truncate(4 * weight.nbytes)
            self._pages = mmap.mmap(file.fileno(), 0)
        own, self.gradient, *moments = torch.frombuffer(self._pages, dtype=weight.dtype).view(4, *weight.shape)
        own.copy_(weight.data)
        drop_file_pages(weight.untyped_storage())
        self.weight, weight.data, self._optimizer = weight, own, torch.optim.AdamW([weight], fused=True)
        self._optimizer.state[weight] = {"step": torch.zeros(()), "exp_avg": moments[0], "exp_avg_sq": moments[1]}
        weight.register_post_accumulate_grad_hook(self._file_gradient)
        self.drop()

    def drop(self, *_: object) -> None:
        self._pages.madvise(mmap.MADV_DONTNEED)

    def _file_gradient(self, weight: nn.Parameter) -> None:
        self.norm = self.gradient.copy_(weight.grad).norm()
        weight.grad = None
        self.drop()

    def update(self, total_norm: torch.Tensor) -> None:
        self.weight.grad = self.gradient
        nn.utils.clip_grads_with_norm_(self.weight, 1.0, total_norm)
        self._optimizer.step()
        self.weight.grad = None
        self.drop()


def by_hand(model: nn.Module) -> Step:
    filed = {weight: InFiles(weight) for weight in model.parameters()}
    for block in model.model.layers:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        for weight in block.parameters():
            block.register_forward_hook(filed[weight].drop)

    def step(tokens: torch.Tensor) -> None:
        model(input_ids=tokens, labels=tokens).loss.backward()
        total_norm = torch.stack([each.norm for each in filed.values()]).norm()
        for each in filed.values():
            each.update(total_norm)

    return step


def prepared(method: str, folder: str) -> tuple[Step, nn.Module]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    if method == "By hand":
        return by_hand(model), model
    model = lowtide.offload(model) if METHODS[method] else model
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(tokens: torch.Tensor) -> None:
        model(input_ids=tokens, labels=tokens).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    planned = partial(lowtide.optimize, step, model, optimizer, spill=True, timeout=10)
    return planned(budget=METHODS[method]) if METHODS[method] else step, model


def peak_and_bits(method: str, folder: str) -> tuple[float, int]:
    prepared(method, f"{folder}/small")[0](torch.randint(1000, (1, 16)))  # imports and compiled code
    torch.manual_seed(0)
    meter, (step, model) = PeakMeter(), prepared(method, f"{folder}/large")
    for _ in range(3):
        step(torch.randint(1000, (4, 256)))
    return meter.peak_bytes / MIB, sum(zlib.crc32(each.detach().numpy()) for each in model.parameters())


def alone(*args: str) -> list[float]:
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    done = subprocess.run([sys.executable, __file__, *args], env=environment, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout.splitlines()[-1])


def times_s(folder: str) -> dict[str, float]:
    steps = {method: prepared(method, f"{folder}/large")[0] for method in METHODS}
    found: dict[str, list[float]] = {method: [] for method in METHODS}
    for method in 5 * list(METHODS):
        start_s = time.perf_counter()
        steps[method](torch.randint(1000, (4, 256)))
        found[method].append(time.perf_counter() - start_s)
    return {method: statistics.median(each[2:]) for method, each in found.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, layers in (("small", 1), ("large", 14)):
            llama(layers, 768).save_pretrained(f"{folder}/{name}")
        found, seconds = {method: alone(method, folder) for method in METHODS}, times_s(folder)
    rows = [
        (method, f"{peak:,.0f}", f"{seconds[method]:.2f}", "yes" if bits == found["Eager"][1] else "no")
        for method, (peak, bits) in found.items()
    ]
    print(markdown([("Method", "Peak, MiB", "Step, s", "Equal to eager"), *rows]), end="")


if __name__ == "__main__":
    transformers.utils.logging.disable_progress_bar()
    print(json.dumps(peak_and_bits(*sys.argv[1:]))) if sys.argv[1:] else main()
