"""Two gloo ranks under `fully_shard`, beside plain FSDP2 with and without checkpointing: real peak, time and bits.

    python benchmarks/sharded.py

Each method has ranks of its own, with one thread each. A peak counts from before the model is made.
"""

import json
import os
import statistics
import tempfile
import time
import zlib
from functools import partial
from pathlib import Path

import torch
import transformers
from shapes import MIB
from tables import markdown
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.device.resident import PeakMeter

RANKS, PLAIN, CHECKPOINTED = 2, "plain", "checkpointed"
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "use_cache": False}


def trained(method: str | int, layers: int, words: int, shape: tuple[int, int]) -> tuple[float, int]:
    """The time of a step, and a checksum of the shards. Any other method than those two is a budget."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=words, **SIZES))
    for block in model.model.layers:
        if method == CHECKPOINTED:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        fully_shard(block)
    optimizer = torch.optim.AdamW(fully_shard(model).parameters())

    def step(tokens: torch.Tensor) -> None:
        model(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    own = (
        step if method in (PLAIN, CHECKPOINTED) else lowtide.optimize(step, model, optimizer, budget=method, timeout=5)
    )
    torch.manual_seed(distributed.get_rank())
    times_s = []
    for _ in range(7):
        start_s = time.perf_counter()
        own(torch.randint(words, shape))
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s[2:]), sum(zlib.crc32(p.to_local().detach().numpy()) for p in model.parameters())


def on_rank(rank: int, folder: str, method: str | int) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    trained(method if method in (PLAIN, CHECKPOINTED) else "min", 1, 1000, (1, 8))  # imports and compiled code
    meter = PeakMeter()
    found = trained(method, 8, 16_001, (4, 256))
    Path(folder, f"{rank}.json").write_text(json.dumps([meter.peak_bytes, *found]))
    distributed.destroy_process_group()


def measured(method: str | int) -> tuple[int, float, tuple[int, ...]]:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (folder, method), RANKS)
        found = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))]
    peaks_bytes, times_s, bits = zip(*found, strict=True)
    return max(peaks_bytes), max(times_s), bits


def main() -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MALLOC_MMAP_THRESHOLD_="65536")
    found = {"FSDP2": (plain := measured(PLAIN)), "FSDP2 with checkpointing": (peer := measured(CHECKPOINTED))}
    found |= {f"lowtide, in {peer[0] / MIB:.0f} MiB": measured(peer[0]), 'lowtide, `"min"`': measured("min")}
    rows = [
        (name, f"{peak_bytes / MIB:.0f}", f"{time_s:.2f}", "yes" if bits == plain[2] else "no")
        for name, (peak_bytes, time_s, bits) in found.items()
    ]
    print(markdown([("Method", "Peak of a rank, MiB", "Step, s", "Equal to FSDP2"), *rows]), end="")


if __name__ == "__main__":
    main()
