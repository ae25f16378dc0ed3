"""Under a budget, a result keeps no activations for a backward that the step did not run: they would not fit."""

from typing import Any, NoReturn

import torch

from lowtide import private
from lowtide.capture.tracker import Tracker, is_plain


def release(result: Any, tracker: Tracker) -> bool:
    """Drop the pending tensors that autograd has saved behind a result. Returns whether there were any."""
    waiting = [leaf.grad_fn for leaf in private.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    seen, released = set(), False
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        for saved in private.saved_tensors(node):
            data = saved.data if saved.unpack_hook is None else None
            if isinstance(data, torch.Tensor) and is_plain(data) and tracker.status(data)[1]:
                saved.register_hooks(_nothing, _refuse)
                released = True
    return released


def _nothing(_: torch.Tensor) -> None:
    return None


def _refuse(_: object) -> NoReturn:
    raise RuntimeError("a step with a budget keeps no autograd history. Call backward() inside the planned function")
