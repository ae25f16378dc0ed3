"""Runs a planned update by calling the user's own optimizer, narrowed to the parameters at hand."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext

import torch

from lowtide.capture.optimizers import Update


def is_settled(update: Update) -> bool:
    """Whether the update will allocate temporaries only. A first one makes state, in the very same sizes."""
    return update.separable and (update.stateless or bool(update.optimizer.state.get(update.members[0][1])))


def apply(update: Update, gradients: Sequence[torch.Tensor | None]) -> None:
    optimizer, groups = update.optimizer, update.optimizer.param_groups
    changes = [(group, dict(options)) for group, options in zip(groups, update.options, strict=True) if options]
    if update.separable:
        ((number, parameter, _),) = update.members
        changes.append((groups[number], {"params": [parameter]}))
    previous = [(group, {key: group[key] for key in changed if key in group}) for group, changed in changes]
    own_gradients = [parameter.grad for _, parameter, _ in update.members]
    try:
        for group, changed in changes:
            group.update(changed)
        if update.separable:
            optimizer.param_groups = [groups[number]]
        _set_gradients(update, gradients)
        homes = [] if update.separable else [parameter.detach() for _, parameter, _ in update.members]
        with nullcontext() if update.autocast is None else torch.autocast(*update.autocast):
            optimizer.step()
        if homes:
            _undo_rebinding(update, homes, gradients)
    finally:
        optimizer.param_groups = groups
        for group, values in previous:
            group.update(values)
        _set_gradients(update, own_gradients)


def _undo_rebinding(update: Update, homes: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor | None]) -> None:
    """Some optimizers assign `p.data` or `p.grad`. The rest of the plan expects the new numbers in the old bytes."""
    for (_, parameter, _), home, gradient in zip(update.members, homes, gradients, strict=True):
        if parameter.data_ptr() != home.data_ptr():
            parameter.data = home.copy_(parameter)
        if gradient is not None and parameter.grad is not None and parameter.grad is not gradient:
            gradient.copy_(parameter.grad)


def _set_gradients(update: Update, gradients: Sequence[torch.Tensor | None]) -> None:
    for (_, parameter, _), gradient in zip(update.members, gradients, strict=True):
        parameter.grad = gradient


def restore_state_order(first_updates: Iterable[Update]) -> None:
    """List new state in the order in which eager would have made it, given these updates in eager's order."""
    for update in first_updates:
        state, parameter = update.optimizer.state, update.members[0][1]
        if update.separable and parameter in state:
            state[parameter] = state.pop(parameter)
