"""What a plan is lowered to: one row for each instruction, which capture/frame.h runs.

A *position* counts the nodes that the step's Python has issued. A *variable* holds one allocation.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from lowtide.capture.trail import COEFFICIENTS, SIZES, Trail
from lowtide.core.structure import Bytes, Indices, starts_of
from lowtide.device.arena import EVERYTHING
from lowtide.ir.calls import Named
from lowtide.runtime.launches import Launches
from lowtide.runtime.templates import Template

END = 2**31 - 1
"""As a position: the step's Python has ended."""
NEEDS, MODE, OPERANDS, RESULTS, FREES, SCRIPT = range(6)
"""The position that it waits for; who runs it; where its three lists of variables start; and its script's first row."""
IN_PYTHON, NATIVE, CONFORMED = range(3)
_ID_BITS = 31


class ReleasePages(NamedTuple):
    start_bytes: int
    stop_bytes: int = EVERYTHING


class Switch(NamedTuple):
    changes: Named


class Commit(NamedTuple):
    """From here on the call cannot be taken back."""


class Settle(NamedTuple):
    """Later kernels wait for this value's transfer."""

    value: int


class MoveState(NamedTuple):
    verb: str
    """`spill`, `settle`, `evict` or `fetch`: a method of `StateMover`."""
    arguments: tuple[int, ...]


class MoveHome(NamedTuple):
    verb: str
    """`fetch`, `arrive`, `change`, `spill`, `settle` or `leave`: a method of `HomeMover`."""
    arguments: tuple[int, ...]


class House(NamedTuple):
    """This value is spilled to a new home, which its storage then keeps."""

    storage: int
    value: int
    variable: int


class Transfer(NamedTuple):
    """Of a value that the step has made."""

    is_spill: bool
    value: int
    variable: int
    offset: int


class AwaitRelease(NamedTuple):
    """The plan counts on the Python having let go of these storages."""

    numbers: Sequence[int]


Chore = ReleasePages | Switch | Commit | Settle | MoveState | MoveHome | House | Transfer


class Norm(Enum):
    """What a batch norm does with the statistics of its batch."""

    KEEPS = auto()
    REUSES = auto()


class Special(NamedTuple):
    """What only a few instructions have."""

    before: tuple[Chore, ...] = ()
    after: tuple[Chore, ...] = ()
    release: AwaitRelease | None = None
    unless_done: tuple[int, ...] = ()
    """It writes these operands from outside, so it is skipped if an earlier plan of this call has run it."""
    norm: Norm | None = None
    workspace: tuple[int, int] = (0, 0)
    """Where an update's starts and ends in the arena."""
    streams: bool = False
    """It looks rows up in a table that is at home."""
    started_at: int = 0
    """The position of the collective that it waits for."""


@dataclass(eq=False)
class Table:
    rows: Indices
    """One more than there are instructions."""
    operands: Indices
    results: Indices
    frees: Indices
    scripts: Bytes
    """What the arena's allocator is told before each kernel."""
    sized: Indices
    """For each row of a script that is as large as a result: its instruction, that result, and the row."""
    templates: Sequence[Template]
    choices: Indices
    """By instruction, as the next two are: its template, if it runs an operator."""
    positions: Indices
    conforms: np.ndarray
    """Nobody has seen its kernel give the recorded layouts, so its results are checked."""
    other_positions: Mapping[int, Sequence[int]]
    """Of the nodes that a fused run stands for."""
    specials: Mapping[int, Special]
    variable_count: int
    taken: Mapping[int, int]
    """By number, the variables of the storages from outside."""
    outputs: Mapping[int, int]
    """By number, the variables of the storages that outlive the plan."""
    arena_bytes: int
    carried_bytes: int
    """How much of the arena the plan expects to be resident between calls."""

    def __post_init__(self) -> None:
        self.launch_ids = np.zeros(len(self.choices), np.int32)
        self.scripts_address = self.scripts.ctypes.data
        self._launches: weakref.ref[Launches] | None = None
        self._latest = self.positions.copy()
        for at, others in self.other_positions.items():
            self._latest[at] = max(self.positions[at], *others)

    @property
    def size_bytes(self) -> int:
        return sum(each.nbytes for each in vars(self).values() if isinstance(each, np.ndarray)) + 300 * len(
            self.specials
        )

    def bind(self, trail: Trail, launches: Launches) -> None:
        """Give each instruction that these nodes allow its launch, unless its sizes are as before."""
        if not self._launches or launches is not self._launches():
            self._launches, self._bound = weakref.ref(launches), np.full(int(self._latest.max(initial=0)) + 1, -1)
        rows = trail.rows[: len(self._bound)]
        keys = rows[:, SIZES].astype(np.int64) << _ID_BITS | rows[:, COEFFICIENTS]
        if not (changed := keys != self._bound[: len(keys)]).any():
            return
        changed = np.append(changed, np.zeros(len(self._bound) - len(keys), np.bool_))
        is_due = changed[self.positions] & (self.choices >= 0)
        is_due[list(self.other_positions)] = False
        due = np.flatnonzero(is_due)
        _, kinds = np.unique(keys[self.positions[due]], return_inverse=True)
        _, firsts, places = np.unique(kinds * len(self.templates) + self.choices[due], True, True)
        examples, ids = due[firsts], rows[:, SIZES : COEFFICIENTS + 1]
        pairs = zip(self.choices[examples].tolist(), ids[self.positions[examples]].tolist(), strict=True)
        found = [launches.launch(self.templates[choice], [source]) for choice, source in pairs]
        late: list[int] = []
        for at, others in self.other_positions.items():
            if changed[sources := [self.positions[at], *others]].any() and self._latest[at] < len(keys):
                found.append(launches.launch(self.templates[self.choices[at]], ids[sources].tolist()))
                due, places = np.append(due, at), np.append(places, len(found) - 1)
            elif changed[sources].any():
                late.append(self._latest[at])
        self.launch_ids[due] = np.array([each.id for each in found], np.int32)[places]
        self._bound[: len(keys)], self._bound[late] = keys, -1

        starts, made_bytes = (
            starts_of(np.array([len(each.made_bytes) for each in found], np.int32)),
            [n for each in found for n in each.made_bytes],
        )
        own = np.full(len(self.choices), -1)
        own[due] = starts[places]
        instructions, slots, script_rows = self.sized[own[self.sized[:, 0]] >= 0].T
        self.scripts[script_rows, 0] = np.array(made_bytes, np.int64)[own[instructions] + slots]
