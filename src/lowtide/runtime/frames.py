"""The variables of one run of a table.

capture/frame.h runs plain kernels by itself. The class here is its interface, and stands in for it where there is no
compiler: every instruction then runs in Python.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lowtide.device.arena import Arena
from lowtide.ir.calls import Layout
from lowtide.ir.tensors import layout_of, start_bytes_of, view_of
from lowtide.runtime.launches import Launches
from lowtide.runtime.table import FREES, OPERANDS, RESULTS, Table


class _Variable(NamedTuple):
    tensor: Any
    origin_bytes: int
    layout: Layout | None


class Frame:
    def __init__(self, table: Table, launches: Launches) -> None:
        self._table, self._launches, self._variables = table, launches, dict[int, _Variable]()
        self._next = 0

    def run(self, first: int, issued: int) -> int:
        """From this instruction on, as far as this many issued nodes allow. Returns the first that it has not run."""
        self._next = first
        return first

    def stopped_at(self) -> int:
        """What `run` has returned, or the instruction that has raised."""
        return self._next

    def operands(self, at: int) -> list[Any]:
        table, found = self._table, []
        layouts = self._launches.by_id[table.launch_ids[at]].operands
        for variable, layout in zip(
            table.operands[table.rows[at, OPERANDS] :][: len(layouts)].tolist(), layouts, strict=True
        ):
            tensor, origin_bytes, own = self._variables[variable]
            found.append(tensor if tensor is None or own == layout else view_of(tensor, layout, origin_bytes))
        return found

    def finish(self, at: int, made: Sequence[torch.Tensor | None]) -> None:
        """Take the results of an instruction that Python has run, and free what dies with it."""
        table, rows = self._table, self._table.rows
        layouts = self._launches.by_id[table.launch_ids[at]].results if made else ()
        for slot, (tensor, layout) in enumerate(zip(made, layouts, strict=True)):
            self._variables[int(table.results[rows[at, RESULTS] + slot])] = _Variable(tensor, 0, layout)
        for variable in table.frees[rows[at, FREES] : rows[at + 1, FREES]].tolist():
            self._variables.pop(variable, None)

    def assign(self, variables: list[int], tensors: list[torch.Tensor], from_outside: bool) -> None:
        """The views of a tensor from outside count from its first element."""
        for variable, tensor in zip(variables, tensors, strict=True):
            origin_bytes = start_bytes_of(tensor) * from_outside
            self._variables[variable] = _Variable(tensor, origin_bytes, layout_of(tensor, origin_bytes))

    def tensors(self, variables: list[int]) -> list[Any]:
        return [self._variables[variable].tensor for variable in variables]

    def clear(self) -> None:
        self._variables = {}


def new_frame(table: Table, launches: Launches, arena: Arena | None) -> Frame:
    if launches.native is None:
        return Frame(table, launches)
    columns = table.rows, table.operands, table.results, table.frees, table.launch_ids, table.scripts
    arm = ctypes.cast(arena.arm, ctypes.c_void_p).value if arena else 0
    return torch.classes.lowtide_native.Frame(
        launches.native, list(map(torch.from_numpy, columns)), table.variable_count, arm
    )
