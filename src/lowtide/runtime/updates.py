"""Runs the update of one parameter a few rows at a time, with the optimizer's own code."""

from collections.abc import Iterator
from typing import Any

import torch

from lowtide.capture.optimizers import State


def by_rows(
    state: State, parameter: torch.Tensor, gradient: torch.Tensor, rows: int
) -> Iterator[list[tuple[State, torch.Tensor, torch.Tensor]]]:
    """Each piece is to be applied before the next is asked for. Every piece starts from the same step count."""
    made = dict[str, torch.Tensor]()
    for start in range(0, len(parameter), rows):
        part, is_last = slice(start, start + rows), start + rows >= len(parameter)
        given = {key: _piece(item, part, is_last) for key, item in state.items()}
        own = dict(given)
        yield [(own, parameter[part], gradient[part])]
        for key, item in own.items():
            if item is not given.get(key) and _has_rows(item):  # a first update has made it
                if key not in made:
                    made[key] = item.new_empty(parameter.shape)
                made[key][part] = item
    state.update({key: made.get(key, state.get(key)) if _has_rows(item) else item for key, item in own.items()})


def _has_rows(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.dim() > 0


def _piece(item: Any, part: slice, is_last: bool) -> Any:
    if _has_rows(item):
        return item[part]
    return item.clone() if isinstance(item, torch.Tensor) and not is_last else item
