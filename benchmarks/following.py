"""What it costs to run a step's Python at every call.

    python benchmarks/following.py [--device cuda]

Each figure is the median ratio of two steps that take turns in one process.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import lowtide
from lowtide.device.find import require_device

Step = Callable[[], object]
WARM_UP = 3


def llama(device: str, layers: int, width: int, tokens: tuple[int, int], read: bool = False, **planned: Any) -> Step:
    """An eager step, unless there are options for `lowtide.optimize`."""
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": max(2, width // 128)}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=layers, use_cache=False, **sizes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(ids: torch.Tensor) -> None:
        loss = model(input_ids=ids, labels=ids).loss
        if read and not loss.isfinite():
            return
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    ids = torch.randint(256, tokens, device=device)
    return partial(lowtide.optimize(step, model, optimizer, **planned) if planned else step, ids)


def compare(label: str, ours: Step, theirs: Step, rounds: int, device: str) -> None:
    def seconds(step: Step) -> float:
        start_s = time.perf_counter()
        step()
        require_device(device).synchronize()
        return time.perf_counter() - start_s

    pairs = [(seconds(ours), seconds(theirs)) for _ in range(WARM_UP + rounds)][WARM_UP:]
    ratio, base_s = statistics.median(a / b for a, b in pairs), statistics.median(b for _, b in pairs)
    print(f"| {label} | {ratio:.2f} | {base_s * 1000:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print(f"{require_device(device).hardware()}\n\n| Step | Ratio | The other step, ms |\n|---|--:|--:|")
    width, tokens = (256, (8, 256)) if device == "cpu" else (1024, (16, 1024))
    wide = partial(llama, device, 4, width, tokens, budget="60%", timeout=5)
    compare("reading the loss before backward, over not reading it", wide(read=True), wide(), 10, device)
    torch.set_num_threads(1)
    tiny = partial(llama, device, 16, 16, (2, 8))
    compare("tiny tensors, over eager", tiny(timeout=3), tiny(), 40, device)
    compare("tiny tensors and `static=True`, over eager", tiny(timeout=3, static=True), tiny(), 40, device)


if __name__ == "__main__":
    main()
