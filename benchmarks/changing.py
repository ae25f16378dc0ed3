"""Steps that change at every call, beside eager and checkpointing: new lengths, layer drop and routing.

    python benchmarks/changing.py [--device cuda]          # time, and the growth of the process
    python benchmarks/changing.py --calls 2000 --eager 40  # whether that growth ends
    python benchmarks/changing.py --depth                  # what planning takes as a model gets deeper

The models are deep and their tensors tiny, so all time is the host's, as it is beside a fast GPU. Each run has a
process of its own, one thread, default settings and no stored plans. Linux only.
"""

import argparse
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

import peft
import torch
import transformers
from shapes import MIB, status_bytes

import lowtide
from lowtide.device.arena import trim_heap
from lowtide.device.find import require_device
from lowtide.formats.files import cache_folder

FIRST_CALLS, VOCABULARY = 4, 4096
NARROW = {"hidden_size": 32, "num_attention_heads": 2, "use_cache": False}
LLAMA = NARROW | {"vocab_size": VOCABULARY, "intermediate_size": 64, "num_key_value_heads": 2}


def with_adapters(layers: int = 28) -> Any:
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **LLAMA))
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))


def dropping_layers() -> Any:
    sizes = {"vocab_size": 256, "ffn_dim": 128, "word_embed_proj_dim": 32, "num_hidden_layers": 24}
    return transformers.OPTForCausalLM(transformers.OPTConfig(layerdrop=0.1, **NARROW, **sizes))


def with_experts() -> Any:
    sizes = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 16}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=4, experts_implementation="eager", **LLAMA, **sizes)
    return transformers.Qwen3MoeForCausalLM(config)


STEPS: dict[str, tuple[Callable[..., Any], range, int]] = {
    "28 layers with LoRA, 32 to 128 tokens": (with_adapters, range(32, 129), 12),
    "The same in tiles": (with_adapters, range(32, 129), 8),
    "24 layers with layer drop": (dropping_layers, range(128, 129), 11),
    "4 layers of 32 experts, in a loop": (with_experts, range(64, 65), 11),
}
"""The model, the lengths of its batches, and the budget in MiB."""


def train(model: Any, lengths: range, method: str, budget_bytes: int, calls: int, device: str) -> dict[str, Any]:
    model, draw, place = model.to(device).train(), random.Random(0), require_device(device)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
    if method == "checkpoint":
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def step(ids: torch.Tensor) -> None:
        model(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    budget_bytes += place.overhead_bytes()
    run = lowtide.optimize(step, model, optimizer, budget=budget_bytes) if method == "lowtide" else step
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")
    times_s, resident, before_bytes = [], [], status_bytes("VmRSS") - status_bytes("RssFile")
    for _ in range(calls):
        ids, started_s = (
            torch.randint(3, model.config.vocab_size, (2, draw.choice(lengths)), device=device),
            time.perf_counter(),
        )
        run(ids)
        place.synchronize()
        times_s.append(time.perf_counter() - started_s)
        resident.append(status_bytes("RssAnon"))
    peak_bytes = status_bytes("VmHWM") - status_bytes("RssFile") - before_bytes
    return {"times_s": times_s, "resident": resident, "peak_bytes": peak_bytes, "solves": getattr(run, "solves", 0)}


def measure_here(name: str | int, method: str, calls: int, device: str) -> None:
    """`name` may be a number of layers."""
    torch.set_num_threads(1)
    train(with_adapters(1), range(8, 9), method, 2**30, 1, device)  # imports and compiled code
    transformers.set_seed(0)
    make, lengths, budget = (
        STEPS[name] if isinstance(name, str) else (lambda: with_adapters(name), range(64, 65), 6 + name // 6)
    )
    print(json.dumps(train(make(), lengths, method, budget * MIB, calls, device)))


def measure(*arguments: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        for purpose in ("kernels", "allocator", "tracker"):
            cache_folder(purpose).mkdir(parents=True, exist_ok=True)
            Path(folder, purpose).symlink_to(cache_folder(purpose))
        command = [sys.executable, __file__, "--here", json.dumps(arguments)]
        output = subprocess.check_output(command, env=os.environ | {"LOWTIDE_CACHE": folder}, text=True)
    return json.loads(output.splitlines()[-1])


def later_s(found: dict[str, Any]) -> float:
    return sum(found["times_s"][FIRST_CALLS:]) / len(found["times_s"][FIRST_CALLS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--calls", type=int, default=40)
    parser.add_argument("--eager", type=int, metavar="CALLS", help="fewer calls for eager and checkpointing")
    parser.add_argument("--steps", type=int, nargs="+", default=range(len(STEPS)), metavar="ROW", help="from zero")
    parser.add_argument("--depth", action="store_true")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        return measure_here(*json.loads(options.here))
    if options.depth:
        print("| Layers | Budget, MiB | Rise of the process, MiB | First call, s |\n|--:|--:|--:|--:|")
        for layers in (30, 60, 120):
            found = measure(layers, "lowtide", 3, options.device)
            print(f"| {layers} | {6 + layers // 6} | {found['peak_bytes'] / MIB:.0f} | {found['times_s'][0]:.1f} |")
        return None
    print(
        "| Step | Eager, ms | Checkpointing | lowtide | First four calls | Solves | Growth, MiB |\n|---"
        + "|--:" * 6
        + "|"
    )
    for name in [list(STEPS)[at] for at in options.steps]:
        eager, peer = (
            measure(name, each, options.eager or options.calls, options.device) for each in ("eager", "checkpoint")
        )
        ours, step_s = measure(name, "lowtide", options.calls, options.device), later_s(eager)
        halves = (max(ours["resident"][: options.calls // part]) - ours["resident"][FIRST_CALLS - 1] for part in (2, 1))
        cells = f"{step_s * 1000:.0f} | {later_s(peer) / step_s:.1f} | {later_s(ours) / step_s:.1f}"
        start, growth = (
            sum(ours["times_s"][:FIRST_CALLS]) / step_s,
            ", then ".join(f"{each / MIB:.0f}" for each in halves),
        )
        print(f"| {name} | {cells} | {start:.0f} | {ours['solves']} | {growth} |", flush=True)
    return None


if __name__ == "__main__":
    main()
