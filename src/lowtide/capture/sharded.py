"""An optimizer's update of DTensors that works element by element is the same update of their local tensors."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from lowtide import private
from lowtide.capture.state import state_of
from lowtide.ir.optimizers import is_elementwise

_twins = weakref.WeakKeyDictionary[Optimizer, Optimizer]()
"""A path knows an optimizer by its id."""


def updates_shards(optimizer: Optimizer) -> bool:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    if not is_elementwise(type(optimizer).__name__) or not any(map(private.is_dtensor, parameters)):
        return False
    state = state_of(optimizer)
    others = ((each, [each.grad, *state.get(each, {}).values()]) for each in parameters)
    return all(
        not private.is_dtensor(item) or item.placements == each.placements for each, own in others for item in own
    )


@contextmanager
def on_local_tensors(optimizer: Optimizer) -> Iterator[Optimizer]:
    """A twin with this rank's part of everything. State that it gains goes to the optimizer, as DTensors."""
    twin, state = _twins.setdefault(optimizer, object.__new__(type(optimizer))), state_of(optimizer)
    pairs = [(each, private.local_of(each)) for group in optimizer.param_groups for each in group["params"]]
    groups = [group | {"params": list(map(private.local_of, group["params"]))} for group in optimizer.param_groups]
    own = {local: _mapped(state[each], private.local_of) for each, local in pairs if each in state}
    vars(twin).clear()
    vars(twin).update(vars(optimizer), param_groups=groups, state=own)
    sharded = [(each, local) for each, local in pairs if local is not each]
    try:
        for each, local in sharded:
            local.grad = None if each.grad is None else private.local_of(each.grad)
        yield twin
        for each, local in pairs:
            if own.get(local) and not state.get(each):
                state[each] = _mapped(own[local], lambda x, like=each: private.sharded_like(like, x) if x.dim() else x)
    finally:
        for _, local in sharded:
            local.grad = None


def forget_state() -> None:
    """After a call, so that no twin keeps alive what the user replaces."""
    for twin in _twins.values():
        vars(twin).clear()


def _mapped(entries: dict[str, Any], convert: Any) -> dict[str, Any]:
    return {key: convert(item) if isinstance(item, torch.Tensor) else item for key, item in entries.items()}
