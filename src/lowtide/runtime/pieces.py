"""Runs an update or a lookup a few rows at a time, with the optimizer's own code and PyTorch's own kernel.

So an update's temporaries are small, and a tensor that is at home is never whole on the device.
"""

from collections.abc import Iterator
from typing import Any

import torch

from lowtide import private
from lowtide.capture.optimizers import State
from lowtide.device import homes
from lowtide.device.find import require_device
from lowtide.ir.tensors import layout_of, start_bytes_of, tensor_in
from lowtide.solve.homes.choices import PIECES


def by_rows(
    state: State, parameter: torch.Tensor, gradient: torch.Tensor, rows: int, born_at_home: bool = False
) -> Iterator[list[tuple[State, torch.Tensor, torch.Tensor]]]:
    """Each piece is to be applied before the next is asked for. Every piece starts from the same step count."""
    made = dict[str, torch.Tensor]()
    for start in range(0, len(parameter), rows):
        part, is_last = slice(start, start + rows), start + rows >= len(parameter)
        wholes = {key: item for key, item in state.items() if _has_rows(item)}
        given = {key: _fetched(item[part]) if key in wholes else _count(item, is_last) for key, item in state.items()}
        own, pieces = dict(given), (_fetched(parameter[part]), _fetched(gradient[part]))
        yield [(own, *pieces)]
        for key, item in own.items():
            if item is not given.get(key) and _has_rows(item) and key not in made:  # a first update has made it
                made[key] = _new_state(item, parameter.shape, born_at_home)
        pairs = [(whole, own[key]) for key, whole in (wholes | made).items()]
        for whole, piece in (*pairs, *zip((parameter, gradient), pieces, strict=True)):
            _put_back(whole[part], piece)
        counts = {key: item for key, item in own.items() if not _has_rows(item)}
        order = list(own)
        del given, own, pieces, pairs
    state.update({key: (state | made | counts)[key] for key in order})


def _has_rows(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.dim() > 0


def _count(item: Any, is_last: bool) -> Any:
    return item.clone() if isinstance(item, torch.Tensor) and not is_last else item


def _new_state(piece: torch.Tensor, shape: torch.Size, at_home: bool) -> torch.Tensor:
    if not at_home:
        return piece.new_empty(shape)
    layout = layout_of(piece).dense_as(tuple(shape))
    return tensor_in(private.storage_of(homes.new_tensor(require_device(layout.device), layout.span_bytes)), layout)


def _fetched(rows: torch.Tensor) -> torch.Tensor:
    if not (rows.is_contiguous() and (home := homes.home_of(private.storage_of(rows)))):
        return rows
    copy = torch.empty_like(rows)
    home.transfer(start_bytes_of(rows), private.storage_of(copy), outward=False)()
    return copy


def _put_back(rows: torch.Tensor, piece: torch.Tensor) -> None:
    if private.storage_address(rows) == private.storage_address(piece):
        return
    if rows.is_contiguous() and (home := homes.home_of(private.storage_of(rows))):
        home.transfer(start_bytes_of(rows), private.storage_of(piece.contiguous()), outward=True)()
    else:
        rows.copy_(piece)


def looked_up(table: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows that are wanted of a table in a file, and the indices among those. A GPU reads them where they lie."""
    if table.is_cuda or not (home := homes.home_of(private.storage_of(table))):
        return table, indices
    wanted, places = indices.unique(return_inverse=True)
    rows, done = table.new_empty(len(wanted), table.shape[1]), 0
    for count in (wanted // max(1, len(table) // (2 * PIECES))).unique_consecutive(return_counts=True)[1].tolist():
        rows[done : done + count] = torch.embedding(table, wanted[done : done + count])
        home.drop_pages()
        done += count
    return rows, places
