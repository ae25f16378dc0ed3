"""Under a budget, a result keeps no activations for a backward that the step did not run: they would not fit."""

from typing import Any, NoReturn

import torch

from lowtide import private
from lowtide.capture.tracker import Tracker, is_plain


def release(result: Any, tracker: Tracker) -> None:
    """Drop the pending tensors that autograd has saved behind a result."""
    nodes = [leaf.grad_fn for leaf in private.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    for saved in private.saved_behind(nodes):
        data = saved.data if saved.unpack_hook is None else None
        if isinstance(data, torch.Tensor) and is_plain(data) and tracker.status(data).pending:
            saved.register_hooks(_nothing, _refuse)


def _nothing(_: torch.Tensor) -> None:
    return None


def _refuse(_: object) -> NoReturn:
    raise RuntimeError("a step with a budget keeps no autograd history. Call backward() inside the planned function")
