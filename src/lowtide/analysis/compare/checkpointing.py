"""What a careful user writes by hand: checkpoint each block of a model, and run the optimizer inside backward."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lowtide.zoo.blocks import find_blocks


def checkpoint_blocks(model: nn.Module) -> Counter[str]:
    """Changes the model, and counts the blocks by kind."""
    kinds = Counter[str]()
    for block, segments in dict(find_blocks(model)).items():
        if segments:
            block.forward = partial(_in_segments, segments)
            kinds["a run of layers"] += len(segments) - 1
        else:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
            kinds[type(block).__name__] += 1
    return kinds


def _in_segments(segments: list[list[nn.Module]], hidden: Any) -> Any:
    """The last one runs as it is, as in `checkpoint_sequential`."""
    for layers in segments[:-1]:
        hidden = checkpoint(_in_turn, layers, hidden, use_reentrant=False)
    return _in_turn(segments[-1], hidden)


def _in_turn(layers: Sequence[nn.Module], hidden: Any) -> Any:
    for layer in layers:
        hidden = layer(hidden)
    return hidden


def update_in_backward(optimizer: torch.optim.Optimizer) -> None:
    """Update each parameter once its gradient is whole, and drop that. The optimizer's own step then finds none."""

    def update(own: torch.optim.Optimizer, _: torch.Tensor) -> None:
        own.step()
        own.zero_grad()

    for group in optimizer.param_groups:
        for parameter in (each for each in group["params"] if each.requires_grad):
            own = type(optimizer)([{**group, "params": [parameter]}])  # type: ignore[call-arg]
            own.state = optimizer.state
            parameter.register_post_accumulate_grad_hook(partial(update, own))
