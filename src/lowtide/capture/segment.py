"""One stretch of a call: from its start, or from where all earlier work had to run, to where all work has to run.

Most calls are one segment. A segment is planned as a whole.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from lowtide import private
from lowtide.capture import trail as trails
from lowtide.capture.dataflow import Dataflow
from lowtide.capture.paths import Bucket, Form, Paths, Place
from lowtide.capture.sizes import Sizes
from lowtide.capture.state import Declared
from lowtide.capture.tracker import UNKNOWN
from lowtide.capture.trail import Trail
from lowtide.core.graph import Call, Role
from lowtide.ir import switches
from lowtide.ir.calls import KernelCall, View, layout_at, with_views

COUNTED_BYTES = 2**16
"""Memory that an operator takes outside the plan is left out of it below this size."""


class Purpose(Enum):
    RUN = auto()
    REPLAY = auto()
    """Run it, and repeat its work later without its Python."""
    RECORD = auto()
    """Only learn its graph. Its weights may have no data."""


class Watched(NamedTuple):
    """A storage from outside that counts against the budget whether or not the step uses it."""

    size_bytes: int
    role: Role
    movable: bool
    owner: int | None
    """The place, among the declared tensors, of the one that it is or is the gradient of."""


class Node(NamedTuple):
    """One row of a trail, spelt out. Storages are named by their numbers."""

    position: int
    form: Form
    place: Place
    operands: list[int]
    makes: range

    @property
    def reads(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self.operands))

    def having(self, role: int) -> tuple[int, ...]:
        return tuple(dict.fromkeys(n for n, roles in zip(self.operands, self.form.roles, strict=True) if roles & role))


class Segment:
    def __init__(self, paths: Paths, declared: Declared, carried: Sequence[torch.Tensor]) -> None:
        """`carried` are the tensors that earlier segments of the call have left alive."""
        self.paths, self.tracker, self.declared = paths, paths.tracker, declared
        self.switches = switches.current()
        self.stream = None if paths.gpu is None else torch.cuda.current_stream(paths.gpu)
        self.outside: dict[int, torch.Tensor] = {}
        """For each storage from outside that a node uses, the tensor that its views count from."""
        self.buckets: dict[int, Bucket] = {}
        """By the position of a collective."""
        self.payloads: dict[int, Any] = {}
        """By position, what a draw, an update or a collective needs of this very call."""
        self.literals: set[int] = set()
        """Storages from outside that hold constants which the step has made itself."""
        self.snapshots: dict[object, torch.Tensor] = {}
        self.last_read: dict[tuple[int, int], torch.Tensor] = {}
        """A copy of the small storage that was last read in part, by its number and version."""
        self.promised: set[int] = set()
        """The addresses of the optimizer state that an update has yet to make."""
        self.rooms: dict[int, int] = {}
        """By the position of a read, the workspace of the operator that then runs at once."""
        self.communicates = False
        self.turns: Any = None
        """Under FSDP, the call's `distributed.turns.Turns`."""
        self.before_update: Callable[[], None] = lambda: None
        self.ahead_bytes = 0
        """What a plan leaves for gathers that begin ahead of their use."""
        self._sizes = [paths.sizes.by_id[0]]
        self._flow: Dataflow | None = None
        self._origins, self._origins_until = dict[int, Place](), 1
        self._exposed: dict[int, Watched] = {}

        gradients = declared.gradients()
        self.gradient_owners = list(gradients)
        """The places of the parameters that have gradients as it begins."""
        self.tracker.clear()
        self._facts = tuple(self.tracker.watch([*declared.tensors, *carried, *gradients.values()]))
        self._carried_count = len(carried)
        self.declared_count = max(self._facts[: 3 * len(declared.tensors) : 3], default=UNKNOWN) + 1
        """The storages of parameters and buffers have the numbers below this."""
        facts, first = list(self._facts), 3 * len(declared.tensors)
        facts[first + 1 : first + 3 * len(carried) : 3] = [0] * len(carried)  # their sizes vary with the batch
        self.setting = paths.number_of((self.switches, self.stream))
        root = tuple(facts), declared.parameter_count, tuple(gradients), self.setting
        self._trail = Trail(number := paths.number_of(root, 16 * len(facts)))
        self.tracker.start_at(number, self.declared_count, self.setting)

    @property
    def position(self) -> int:
        """How many nodes are issued."""
        return self.tracker.cursor()[0]

    @property
    def trail(self) -> Trail:
        """It is always the same object."""
        if self.position > len(self._trail):
            self._trail.extend(*map(private.TensorBase.numpy, self.tracker.take_trail()))
        return self._trail

    def repeat(self, trail: Trail) -> None:
        """In place of following the step's Python."""
        self._trail = trail

    @property
    def flow(self) -> Dataflow:
        trail, count = self.trail, self.tracker.cursor()[1]
        if self._flow is None or (len(self._flow.facts), len(self._flow.makers)) != (len(trail.rows), count):
            self._flow = Dataflow(trail, count)
        return self._flow

    def nodes(self, positions: Iterable[int] | None = None) -> list[Node]:
        """By default, all."""
        trail, forms, places = self.trail, self.paths.forms, self.paths.places
        return [
            Node(
                at,
                forms[trail.rows[at, trails.FORM]],
                places[trail.rows[at, trails.PLACE]],
                trail.operands(at),
                trail.made(at),
            )
            for at in (range(1, len(trail.rows)) if positions is None else map(int, positions))
        ]

    def collect_sizes(self) -> list[Sizes]:
        """By position. It is always the same list."""
        self._sizes += map(
            self.paths.sizes.by_id.__getitem__, self.trail.rows[len(self._sizes) :, trails.SIZES].tolist()
        )
        return self._sizes

    def coefficients_at(self, position: int) -> tuple[Any, ...]:
        return self.paths.sizes.coefficients[self._trail.rows[position, trails.COEFFICIENTS]]

    def origins(self) -> dict[int, Place]:
        """By the number of a node of autograd's, where the forward made it."""
        rows, self._origins_until = self.trail.rows[self._origins_until :], len(self._trail.rows)
        forward = rows[rows[:, trails.FLAGS] & trails.BACKWARD == 0]
        for number, place in forward[:, [trails.AUTOGRAD_NODE, trails.PLACE]].tolist():
            self._origins.setdefault(number, self.paths.places[place])
        return self._origins

    def sizes_bytes(self) -> np.ndarray:
        """By the storage's number."""
        return private.TensorBase.numpy(self.tracker.sizes_bytes())

    def call_of(self, node: Node, value_of: Callable[[int], int] = int) -> Call:
        """With the sizes and coefficients of this call, and with `value_of` each storage's number."""
        sizes, numbers = (
            self.paths.sizes.by_id[self._trail.rows[node.position, trails.SIZES]],
            [*node.operands, *node.makes],
        )
        layouts, coefficients = sizes.layouts, self.coefficients_at(node.position)
        call = with_views(
            node.form.call,
            lambda view: View(
                value_of(numbers[view[0]]), layout_at(view.slot, layouts) if layouts else view[1], view.slot
            ),
            sizes.extents,
            coefficients,
        )
        varies = isinstance(call, KernelCall) and repr(coefficients) != repr(node.place.coefficients)
        return replace(call, varies=True) if varies else call  # type: ignore[call-arg]

    def collect_outside(self) -> dict[int, torch.Tensor]:
        self.outside.update(zip(*self.tracker.take_held(), strict=True))
        return self.outside

    def watch(self, tensor: torch.Tensor, least_bytes: int = 0, role: Role = Role.ACTIVATION) -> int:
        """Count a real tensor against the budget while it lives, unless it is smaller than this. Returns its number."""
        number, size_bytes, _ = self.tracker.watch([tensor])
        if size_bytes >= max(least_bytes, self._exposed[number].size_bytes if number in self._exposed else 0):
            self._exposed[number] = Watched(size_bytes, role, False, None)
        return number

    def leave_room(self, position: int, size_bytes: int) -> None:
        if size_bytes:
            self.rooms[position] = size_bytes

    def watched(self) -> dict[int, Watched]:
        return self._exposed | self._watched_from_the_start

    @cached_property
    def _watched_from_the_start(self) -> dict[int, Watched]:
        parameters, count = self.declared.parameter_count, len(self.declared.tensors)
        roles = [Role.PARAMETER] * parameters + [Role.BUFFER] * (count - parameters)
        roles += [Role.ACTIVATION] * self._carried_count + [Role.GRADIENT] * len(self.gradient_owners)
        owners = [*range(count), *[None] * self._carried_count, *self.gradient_owners]
        found: dict[int, Watched] = {}
        for at, (role, owner) in enumerate(zip(roles, owners, strict=True)):
            number, size_bytes, movable = self._facts[3 * at : 3 * at + 3]
            if number == UNKNOWN:  # such as a sparse tensor
                continue
            if number not in found:
                found[number] = Watched(size_bytes, role, bool(movable), owner)
            elif found[number].role is Role.ACTIVATION:  # a carried storage, which holds gradients
                found[number] = found[number]._replace(role=role, owner=owner)
            elif not found[number].movable and (whole := self.tracker.whole(number)):  # a flat buffer of several
                total_bytes = min(whole[0].numel(), found[number].size_bytes + size_bytes)
                found[number] = found[number]._replace(size_bytes=total_bytes)
        return found

    def deaths(self) -> dict[int, int]:
        pairs = self.tracker.deaths()
        return dict(zip(pairs[-2::-2], pairs[::-2], strict=True))
