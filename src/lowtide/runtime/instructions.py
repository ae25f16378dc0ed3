"""What a plan is lowered to: one record for each line or two of the source that runs it.

A *position* counts the nodes that the step's Python has issued. A *variable* holds one allocation.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from lowtide.device.arena import EVERYTHING
from lowtide.ir.calls import Derived, Layout, Named

END = 2**61
"""As a position: the step's Python has ended."""


class Allocation(NamedTuple):
    """One that is to come."""

    size_bytes: int
    offset: int
    number: int | None = None
    """In each call it is as large as the storage with this number."""
    may_shrink: bool = True
    """It also serves a smaller size that nothing else expects."""


Requests = tuple[Allocation, ...]


class Sized(NamedTuple):
    """A layout, and where each call has its own: among the sizes of the node at this position."""

    layout: Layout
    position: int
    slot: int | Derived
    """Negative if it is the same in every call."""


@dataclass(frozen=True)
class Operand:
    """A view of the tensor in a variable."""

    variable: str
    base: Layout
    view: Sized
    from_outside: bool


@dataclass(frozen=True)
class Size:
    """An argument that follows the batch."""

    position: int
    slot: int | Derived
    example: Any


@dataclass(frozen=True)
class Coefficient:
    position: int
    slot: int
    example: float | complex


class Handover(NamedTuple):
    """What a running plan yields at a read."""

    position: int
    tensors: tuple[Any, ...]


@dataclass(frozen=True)
class Await:
    position: int


@dataclass(frozen=True)
class Take:
    """Bring in a tensor from outside the step."""

    variable: str
    number: int


@dataclass(frozen=True)
class Switch:
    changes: Named


@dataclass(frozen=True)
class Commit:
    """From here on the call cannot be taken back."""


@dataclass(frozen=True)
class Launch:
    name: str
    """Its operator's id and module, for the reader."""
    position: int
    target: str
    args: tuple[Any, ...]
    kwargs: Named
    results: tuple[tuple[str, Sized] | None, ...]
    requests: Requests
    grad: bool = False
    random: bool = False
    unless_done: tuple[Operand, ...] = ()
    """It writes these tensors from outside, so it is skipped if an earlier plan of this call has run it."""
    statistics: tuple[int, ...] = ()
    """The positions of running statistics, which only one run in a call may update."""
    conforms: bool = False
    """Nobody has seen this kernel give the recorded layouts, so its results are checked."""
    keeps_statistics: bool = False
    """It is a batch norm that `RecomputeNorm` will repeat."""
    autocast: Named = ()


@dataclass(frozen=True)
class RecomputeNorm:
    name: str
    position: int
    x: Operand
    bias: Operand | None
    variables: tuple[str, ...]
    requests: Requests


@dataclass(frozen=True)
class Update:
    name: str
    position: int
    members: tuple[tuple[int, Operand, Operand], ...]
    """Each parameter's place in its `step()`, the parameter, and its gradient."""
    tensors: Named
    requests: Requests
    workspace: tuple[int, int]
    """Where that starts and ends in the arena."""
    rows: int


@dataclass(frozen=True)
class StartCollective:
    position: int
    tensor: Operand


@dataclass(frozen=True)
class WaitForCollective:
    started_at: int


@dataclass(frozen=True)
class Read:
    position: int
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class AwaitRelease:
    """The plan counts on the Python having let go of these storages."""

    numbers: tuple[int, ...]


@dataclass(frozen=True)
class Spill:
    value: int
    variable: str


@dataclass(frozen=True)
class Fetch:
    value: int
    variable: str
    view: Sized
    requests: Requests


@dataclass(frozen=True)
class Settle:
    """Later kernels wait for this value's transfer."""

    value: int


@dataclass(frozen=True)
class MoveState:
    verb: str
    """`spill`, `settle`, `evict` or `fetch`: a method of `StateMover`."""
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class ReleasePages:
    start_bytes: int
    stop_bytes: int = EVERYTHING


@dataclass(frozen=True)
class Free:
    variable: str


Lowered = (
    Await
    | Take
    | Switch
    | Commit
    | Launch
    | RecomputeNorm
    | Update
    | StartCollective
    | WaitForCollective
    | Read
    | AwaitRelease
    | Spill
    | Fetch
    | Settle
    | MoveState
    | ReleasePages
    | Free
)


@dataclass(frozen=True)
class Lowering:
    instructions: tuple[Lowered, ...]
    outputs: dict[int, str]
    """The variable of each storage that outlives the plan, by its number."""
    arena_bytes: int
    carried_bytes: int
    """How much of the arena the plan expects to be resident between calls."""
