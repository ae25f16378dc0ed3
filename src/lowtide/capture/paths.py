"""What the numbers in a step's trails stand for: forms of work, and places in the model.

Equal layers share their forms, so a path that was never taken needs nothing new if its parts were.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from lowtide.capture.loading import new_tracker
from lowtide.capture.sizes import SizeTable
from lowtide.capture.visibility import Visibility
from lowtide.core.graph import Call, Phase
from lowtide.ir.calls import Layout

_FORM_BYTES, _OPERAND_BYTES, _PLACE_BYTES = 2000, 600, 200
"""About what each takes, with its keys."""


class StateEntry(NamedTuple):
    """One tensor of one parameter's optimizer state."""

    key: str
    size_bytes: int
    operand: int | None
    """Its place among the update's operands; None until the first update has made it."""
    layout: Layout | None
    """None if it is the tensor that its storage was first used with."""


class Bucket(NamedTuple):
    """What a collective's tensor is to DistributedDataParallel."""

    name: str
    eager_keeps: bool
    replaces: tuple[int, ...]
    """The gradients that eager holds for as long as the plan holds the bucket."""


@dataclass(eq=False, slots=True)
class Form:
    """A piece of work apart from its storages and sizes."""

    target: str
    call: Call
    """Each view is of its place among the operands and then the results, with the layout that was seen first."""
    roles: tuple[int, ...]
    """Of each operand, as in `capture.trail`."""
    make_count: int = 0
    random: bool = False
    has_effects: bool = False
    """It does more than write its tensors, so it runs once, and only when the path is certain."""
    sent_bytes: int = 0
    """For a collective."""
    state: tuple[tuple[StateEntry, ...], ...] = ()
    """For each member of an update."""
    communication: str = ""
    """For a collective: equal on ranks whose calls match."""
    id: int = 0
    target_id: int = 0


class Place(NamedTuple):
    """Where in the model a node was issued."""

    phase: Phase = Phase.FORWARD
    module: str = ""
    line: tuple[str, int] | None = None
    """The file and line, outside PyTorch. In backward, those of the forward."""
    coefficients: tuple[Any, ...] = ()
    """Those that were seen here first."""


class Paths:
    def __init__(self) -> None:
        self.tracker = new_tracker()
        self.visibility = Visibility(self.tracker)
        self.workspaces: dict[Hashable, tuple[int, int]] = {}
        """For an operator that runs at once, and a class of sizes: the bytes of its operands, and of its workspace."""
        self.gpu: int | None = None
        self.forget()

    def number_of(self, key: Hashable, size_bytes: int = 0) -> int:
        """For a root, a setting or a target."""
        self.size_bytes += size_bytes * (key not in self._numbers)
        return self._numbers.setdefault(key, len(self._numbers))

    def form(self, key: tuple[Any, ...], make: Callable[[], Form]) -> Form:
        if (form := self._forms.get(key)) is None:
            form = self._forms[key] = make()
            form.id, form.target_id = len(self.forms), self.number_of(form.target)
            self.forms.append(form)
            self.size_bytes += _FORM_BYTES + _OPERAND_BYTES * len(form.roles)
        return form

    def add_place(self, find: Callable[[], Place]) -> None:
        """The tracker has given the latest node the next number."""
        self.places.append(Place())
        self.places[-1] = find()
        self.size_bytes += _PLACE_BYTES

    def forget_sizes(self) -> None:
        """Between calls. No path or plan is lost."""
        self.tracker.forget_sizes()
        self.sizes = SizeTable()

    def forget(self) -> None:
        self.forget_sizes()
        self.tracker.forget_paths()
        self.forms, self.places, self.size_bytes = list[Form](), list[Place](), 0
        self._forms, self._numbers = dict[Hashable, Form](), dict[Hashable, int]()
