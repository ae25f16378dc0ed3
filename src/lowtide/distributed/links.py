"""FSDP's two collectives, in place on a tensor with one row for each rank. Each returns what to wait for.

Gloo's own versions first copy the whole tensor, which no plan would know of.
"""

from typing import Any

import torch
from torch import distributed

_SMALL_BYTES = 2**18


def _is_gloo(rows: torch.Tensor, group: Any) -> bool:
    return f"{rows.device.type}:gloo" in distributed.get_backend_config(group)


def gather(rows: torch.Tensor, group: Any) -> list[Any]:
    """This rank's row is filled already."""
    if _is_gloo(rows, group) and rows.nbytes > _SMALL_BYTES:
        return [distributed.broadcast(x, group=group, group_src=at, async_op=True) for at, x in enumerate(rows)]
    start = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor
    return [start(rows.view(-1), rows[group.rank()], group=group, async_op=True)]


def reduce_scatter(rows: torch.Tensor, group: Any, operation: Any) -> Any:
    """This rank's row gets the result. Gloo's is an all-reduce of its copy, so the sums are the same."""
    if _is_gloo(rows, group):
        return distributed.all_reduce(rows.view(-1), op=operation, group=group, async_op=True)
    start = getattr(distributed, "reduce_scatter_single", None) or distributed.reduce_scatter_tensor
    return start(rows[group.rank()], rows.view(-1), op=operation, group=group, async_op=True)
