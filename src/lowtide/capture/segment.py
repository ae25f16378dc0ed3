"""One stretch of a call: from its start, or from where all earlier work had to run, to where all work has to run.

Most calls are one segment. A segment is planned as a whole.
"""

from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch

from lowtide import private
from lowtide.capture.dataflow import Dataflow
from lowtide.capture.paths import Node, Paths
from lowtide.capture.sizes import Sizes
from lowtide.capture.state import Declared
from lowtide.capture.tracker import UNKNOWN
from lowtide.core.graph import Call, Role
from lowtide.ir import switches
from lowtide.ir.calls import View, layout_at, with_views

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


class Segment:
    def __init__(self, paths: Paths, declared: Declared, carried: Sequence[torch.Tensor]) -> None:
        """`carried` are the tensors that earlier segments of the call have left alive."""
        self.paths, self.tracker, self.declared = paths, paths.tracker, declared
        self.switches = switches.current()
        self.stream = None if paths.gpu is None else torch.cuda.current_stream(paths.gpu)
        self.outside: dict[int, torch.Tensor] = {}
        """For each storage from outside that a node uses, the tensor that its views count from."""
        self.coefficients: dict[int, tuple[Any, ...]] = {}
        """By position, where they differ from the node's."""
        self.payloads: dict[int, Any] = {}
        """By position, what a draw, an update or a collective needs of this very call."""
        self.literals: set[int] = set()
        """Storages from outside that hold constants which the step has made itself."""
        self.snapshots: dict[object, torch.Tensor] = {}
        self.promised: set[int] = set()
        """The addresses of the optimizer state that an update has yet to make."""
        self.rooms: dict[int, int] = {}
        """By the position of a read, the workspace of the operator that then runs at once."""
        self._sizes = [paths.sizes.by_id[0]]
        self._flow = Dataflow()
        self._exposed: dict[int, Watched] = {}

        gradients = declared.gradients()
        self._gradient_owners = list(gradients)
        self.tracker.clear()
        self._facts = tuple(self.tracker.watch([*declared.tensors, *carried, *gradients.values()]))
        self._carried_count = len(carried)
        self.declared_count = max(self._facts[: 3 * len(declared.tensors) : 3], default=UNKNOWN) + 1
        """The storages of parameters and buffers have the numbers below this."""
        facts, first = list(self._facts), 3 * len(declared.tensors)
        facts[first + 1 : first + 3 * len(carried) : 3] = [0] * len(carried)  # their sizes vary with the batch
        key: Hashable = tuple(facts), declared.parameter_count, tuple(gradients), self.switches, self.stream
        self.root = paths.root(key)
        self.tracker.start_at(self.root.id)

    @property
    def node(self) -> Node:
        """The latest."""
        return self.paths.nodes[self.tracker.cursor()[0]]

    @property
    def flow(self) -> Dataflow:
        self.collect_sizes()
        return self._flow.extend_to(self.node)

    def collect_sizes(self) -> list[Sizes]:
        """By position. It is always the same list."""
        self._sizes += map(self.paths.sizes.by_id.__getitem__, self.tracker.take_trail())
        return self._sizes

    def sizes_bytes(self) -> np.ndarray:
        """By the storage's number."""
        return private.TensorBase.numpy(self.tracker.sizes_bytes())

    def call_of(self, node: Node, value_of: Callable[[int], int] = int) -> Call:
        """With the sizes of this call, and with `value_of` each storage's number."""
        layouts, extents = (sizes := self._sizes[node.position]).layouts, sizes.extents
        return with_views(
            node.call,
            lambda view: View(value_of(view[0]), layout_at(view.slot, layouts) if layouts else view[1], view.slot),
            extents,
        )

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
        parameters, count = self.declared.parameter_count, len(self.declared.tensors)
        roles = [Role.PARAMETER] * parameters + [Role.BUFFER] * (count - parameters)
        roles += [Role.ACTIVATION] * self._carried_count + [Role.GRADIENT] * len(self._gradient_owners)
        owners = [*range(count), *[None] * self._carried_count, *self._gradient_owners]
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
        return self._exposed | found

    def deaths(self) -> dict[int, int]:
        pairs = self.tracker.deaths()
        return dict(zip(pairs[-2::-2], pairs[::-2], strict=True))
