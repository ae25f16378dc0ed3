"""Recomputes a batch norm from the statistics of its first run, in one pass over its input instead of three.

The kernel computes `x * a + (bias - mean * a)` with `a = weight * invstd` in training, and the same in evaluation with
`invstd = 1 / sqrt(variance + eps)`. So evaluation with a variance of one, and `a` as the weight, gives training's bits.
That is a fact about one kernel, so a plan relies on it only where profiling has seen it hold.
"""

from collections.abc import Sequence
from typing import Any

import torch

TARGET = "aten.native_batch_norm.default"
_NEGLIGIBLE_EPS = 1e-30

Statistics = tuple[torch.Tensor, ...]


def applies(target: str, args: Sequence[Any]) -> bool:
    return target == TARGET and args[5] and args[0].is_cpu and args[0].dtype in (torch.float32, torch.float64)


def keep_statistics(weight: torch.Tensor | None, mean: torch.Tensor, invstd: torch.Tensor) -> Statistics:
    """Four numbers a channel, which last until the step ends."""
    return mean.clone(), invstd.clone(), invstd.clone() if weight is None else weight * invstd, torch.ones_like(mean)


def recompute(
    x: torch.Tensor, bias: torch.Tensor | None, kept: Statistics
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    mean, invstd, scale, one = kept
    copies = mean.clone(), invstd.clone()  # first, as the kernel allocates them before its temporaries
    return torch.native_batch_norm(x, scale, bias, mean, one, False, 0.0, _NEGLIGIBLE_EPS)[0], *copies
