"""Tiles and fused kernels on small Llamas, beside what an expert would write by hand. Linux only.

    python benchmarks/language_models.py tiles
    python benchmarks/language_models.py fusion

Peaks are those of `lowtide compare`, each from a fresh process. A time is the median ratio of two steps that take turns
in one process, so that a machine whose speed drifts slows both alike.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lowtide.analysis.compare import CompareSettings, Method, compare_case
from lowtide.analysis.compare.methods import wrap
from lowtide.zoo.build import build
from lowtide.zoo.spec import Case, ModelSpec, choose

Llama = tuple[ModelSpec, Case]
Step = Callable[[], object]
MIB, WARM_UP, ROUNDS, TIMEOUT_S = 2**20, 2, 3, 10
CHECKPOINT, CHUNKED = Method("checkpoint", "checkpoint"), Method("chunked", "chunked")


def llama(layers: int, feed_forward: int, vocabulary: int, batch_size: int = 8, lora: int | None = None) -> Llama:
    sizes = {"num_hidden_layers": layers, "intermediate_size": feed_forward, "vocab_size": vocabulary}
    options = sizes | {"hidden_size": 256, "num_attention_heads": 4, "tie_word_embeddings": True}
    return choose("llama", options=options, batch_size=batch_size, seq_len=512, optimizer="adamw", lora=lora)


def planned(**options: Any) -> Method:
    return Method("lowtide", "lowtide", {"timeout": TIMEOUT_S} | options)


def peaks_bytes(model: Llama, *methods: Method) -> list[int]:
    rows = compare_case(*model, methods, CompareSettings(steps=1)).rows
    if failed := [f"{row.label}: {row.cause}" for row in rows if row.status != "ok"]:
        raise SystemExit("; ".join(failed))
    return [row.warm_peak_bytes for row in rows]


def step_of(model: Llama, method: Method, compile_blocks: bool = False) -> Step:
    work = build(*model)
    for block in work.state[0].model.layers if compile_blocks else ():
        block.forward = torch.compile(block.forward, dynamic=False)
    return partial(wrap(method, work).step, *work.args, **work.kwargs)


def time_ratio(ours: Step, theirs: Step) -> float:
    def seconds(step: Step) -> float:
        start_s = time.perf_counter()
        step()
        return time.perf_counter() - start_s

    return statistics.median([seconds(ours) / seconds(theirs) for _ in range(WARM_UP + ROUNDS)][WARM_UP:])


def tiles() -> None:
    print("| Model | `exact` | Lowest peak, MiB | The peer's | Time over the peer's |\n|---|---|--:|--:|--:|")
    for name, model, exact in (
        ("As above", llama(4, 1024, 64_000), False),
        ("With adapters of rank 16, so the head is frozen", llama(4, 1024, 64_000, lora=16), True),
        ("2 layers with feed-forward blocks of 8,192, and a vocabulary of 256", llama(2, 8192, 256), False),
    ):
        peer_bytes, own_bytes = peaks_bytes(model, CHUNKED, planned(budget="min", exact=exact))
        ratio = time_ratio(step_of(model, planned(budget=peer_bytes, exact=exact)), step_of(model, CHUNKED))
        cells = name, "yes" if exact else "no", f"{own_bytes / MIB:,.0f}", f"{peer_bytes / MIB:,.0f}", f"{ratio:.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)


def fusion() -> None:
    model = llama(8, 256, 256, batch_size=32)
    print("| lowtide with `exact=False` | Compared with | Time |\n|---|---|--:|")
    ratio = time_ratio(step_of(model, planned(exact=False)), step_of(model, planned()))
    print(f"| With no budget | lowtide with `exact=True` | {ratio:.2f} |", flush=True)
    ours = step_of(model, planned(budget=peaks_bytes(model, CHECKPOINT)[0], exact=False))
    ratio = time_ratio(ours, step_of(model, CHECKPOINT, compile_blocks=True))
    print(f"| In the memory of checkpointing | checkpointing with `torch.compile` on each block | {ratio:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("tiles", "fusion"))
    {"tiles": tiles, "fusion": fusion}[parser.parse_args().part]()
