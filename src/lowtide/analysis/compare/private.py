"""The private PyTorch APIs that a comparison needs: the compiler's counters and budget, and CUDA's snapshots."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch._functorch import config


def reset_compiler(activation_memory_budget: float | None) -> None:
    torch.compiler.reset()
    counters.clear()
    if activation_memory_budget is not None:
        config.activation_memory_budget = float(activation_memory_budget)


def graphs_and_breaks() -> tuple[int, int]:
    """Since the last reset."""
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


def cuda_snapshot(step: Callable[[], Any], path: Path) -> None:
    torch.cuda.memory._record_memory_history()
    try:
        step()
        torch.cuda.synchronize()
        torch.cuda.memory._dump_snapshot(str(path))
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)
