"""A plan: run, spill and fetch instructions. Frees are not instructions; they follow from last use.

Running an operator or fetching a value makes a new copy, and a reader takes the latest copy. A copy lives from the
instruction that makes it through the last instruction that uses it. docs/reference/formats.md has the full rules.
"""

from dataclasses import dataclass, field
from enum import StrEnum

from lowtide.core.graph import NO_HOMES, Homes

Groups = tuple[tuple[str | int, ...], ...]


class Action(StrEnum):
    RUN = "run"
    SPILL = "spill"
    FETCH = "fetch"


@dataclass(frozen=True, slots=True)
class Instruction:
    action: Action
    index: int
    """An operator to run, or a value to spill or fetch."""
    workspace_bytes: int = 0
    overlap: int = 0
    """A spill runs beside this many following instructions, and its value stays resident through them."""
    offsets: tuple[int | None, ...] = ()
    """Once placed: the arena offset of each value in `makes`, or of the fetched value. None is outside the arena."""
    workspace_offset: int | None = None
    release_to: int | None = None
    """Before this instruction, the arena's pages above this offset go back to the system."""
    holes: tuple[tuple[int, int], ...] = ()
    """So do those between each of these pairs of offsets, which lie in gaps between the arena's tensors."""


@dataclass(frozen=True, slots=True)
class Solve:
    """How one pass went. `objective` and `bound` are bytes for order and address, and added seconds otherwise."""

    problem: str
    """`order`, `address`, `remat`, `spill` or `joint`."""
    method: str
    """What gave the plan, such as `eager`, `search` or `ilp:glpk`."""
    objective: float
    bound: float | None
    bound_for: str
    """The plans that the bound holds for, in words."""
    elapsed_s: float | None = field(default=None, compare=False)
    """Measured, and so left out of a plan's file."""

    @property
    def gap(self) -> float | None:
        """The share of the objective that is not proven necessary."""
        if self.bound is None:
            return None
        return max(0.0, 1 - self.bound / self.objective) if self.objective > 0 else 0.0


@dataclass(frozen=True)
class Plan:
    graph_digest: str
    instructions: tuple[Instruction, ...]
    eager_peak_bytes: int
    peak_bytes: int
    eager_time_s: float
    time_s: float
    """Predicted from the costs, as `eager_time_s` is."""
    order_bound_bytes: int = 0
    arena_peak_bytes: int | None = None
    """The resident arena plus all that is outside it, at its highest. None until the plan is placed."""
    solves: tuple[Solve, ...] = ()
    cut_short: bool = False
    """A search for it used up its work, so a longer timeout may give a better plan."""
    groups: Groups = ()
    """The names of the updates that were merged into each of its graph's, in the order in which they run."""
    homes: Homes = NO_HOMES

    @property
    def promise_bytes(self) -> int:
        """What is held against a budget."""
        return self.peak_bytes if self.arena_peak_bytes is None else self.arena_peak_bytes

    @property
    def overhead(self) -> float:
        """Added time over eager's."""
        return max(0.0, self.time_s / self.eager_time_s - 1) if self.eager_time_s else 0.0

    @property
    def fragmentation(self) -> float:
        """The share of the promise that is gaps and alignment."""
        return 1 - self.peak_bytes / self.promise_bytes if self.promise_bytes else 0.0
