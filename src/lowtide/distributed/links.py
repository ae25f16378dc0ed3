"""FSDP's two collectives, in place on a tensor with one row for each rank.

Gloo's own versions first copy the whole tensor, which no plan would know of.
"""

from typing import Any, NamedTuple

import torch
from torch import distributed


class Running(NamedTuple):
    works: list[Any]
    views: list[torch.Tensor]

    def wait(self) -> None:
        for work in self.works:
            work.wait()
        for view in self.views:  # the backend's thread lets go a moment later, when the plan may need those bytes
            view.set_()  # type: ignore[call-overload]


def _is_gloo(rows: torch.Tensor, group: Any) -> bool:
    return f"{rows.device.type}:gloo" in distributed.get_backend_config(group)


def gather(rows: torch.Tensor, group: Any) -> Running:
    """This rank's row is filled already."""
    if _is_gloo(rows, group):
        views = [rows[at] for at in range(len(rows))]
        works = [distributed.broadcast(x, group=group, group_src=at, async_op=True) for at, x in enumerate(views)]
        return Running(works, views)
    views = [rows.view(-1), rows[group.rank()]]
    start: Any = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor
    return Running([start(*views, group=group, async_op=True)], views)


def reduce_scatter(rows: torch.Tensor, group: Any, operation: Any) -> Running:
    """This rank's row gets the result. Gloo's is an all-reduce of its copy, so the sums are the same."""
    views = [rows[group.rank()], rows.view(-1)]
    if _is_gloo(rows, group):
        return Running([distributed.all_reduce(views[1], op=operation, group=group, async_op=True)], views)
    start: Any = getattr(distributed, "reduce_scatter_single", None) or distributed.reduce_scatter_tensor
    return Running([start(*views, op=operation, group=group, async_op=True)], views)
