"""A sharded weight's all-gather, as a kernel with no effect. So a plan may drop the weight, and gather it again.

Only a running plan talks to the other ranks. Anywhere else, as when it is measured, this rank's shard stands for all.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Fill = Callable[[str, torch.Tensor], None]
"""Is given a weight's name, and a tensor with one row for each rank, to fill with their shards."""
_thread = threading.local()


@contextmanager
def filled_by(fill: Fill) -> Iterator[None]:
    _thread.fill = fill
    try:
        yield
    finally:
        _thread.fill = None


def _empty(shard: torch.Tensor, name: str, ranks: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty((ranks, shard.numel()), dtype=dtype, device=shard.device)


def _gather(shard: torch.Tensor, name: str, ranks: int, dtype: torch.dtype) -> torch.Tensor:
    whole = _empty(shard, name, ranks, dtype)
    if fill := getattr(_thread, "fill", None):
        fill(name, whole)
        return whole
    return whole.copy_(shard)


_LIBRARY = torch.library.Library("lowtide", "FRAGMENT")
_LIBRARY.define("gather_shards(Tensor shard, str name, int ranks, ScalarType dtype) -> Tensor")
_LIBRARY.impl("gather_shards", _gather, "CompositeExplicitAutograd")
torch.library.register_fake("lowtide::gather_shards", _empty, lib=_LIBRARY)
gather_shards = torch.ops.lowtide.gather_shards.default
