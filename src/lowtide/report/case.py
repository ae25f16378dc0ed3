"""All that is known about one case: the input to every table and page."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan, Solve

LEVERS = {
    "remat": "rematerialization",
    "spill": "spilling",
    "joint": "joint",
    "tiles": "tiles",
    "offload": "offloading",
}
"""Each lever, and the prefix of its columns. The first two are MODeL's. Only the last uses tiles."""
TITLES = {"remat": "Recomputing", "spill": "Spilling", "joint": "Both", "tiles": "Tiles", "offload": "Offloading"}
HEADLINE_SAVING = 0.5


@dataclass(frozen=True)
class Tradeoff:
    """One point of a sweep, without its instructions. Savings are shares of the reordered peak."""

    lever: str
    saving: float
    reached: float
    clipped: bool
    peak_bytes: int
    arena_peak_bytes: int
    overhead: float
    elapsed_s: float | None
    solve: Solve | None = None
    cut_short: bool = False

    @property
    def name(self) -> str:
        return f"{self.lever}-{float(self.saving)}"


@dataclass(frozen=True)
class Verification:
    """A plan that was run beside eager, or the reason why it was not."""

    status: str
    reason: str | None = None
    measured_peak_bytes: int | None = None
    promised_peak_bytes: int | None = None
    measured_time_s: float | None = None
    predicted_time_s: float | None = None


@dataclass(frozen=True)
class CaseResult:
    """A case that failed has whatever was made before it did."""

    model: str
    mode: str
    batch_size: int
    errors: Mapping[str, str] = field(default_factory=dict)
    """By stage."""
    graph: Graph | None = None
    costs: Costs | None = None
    ordered: Plan | None = None
    placed: Plan | None = None
    tradeoffs: tuple[Tradeoff, ...] = ()
    drawn: Mapping[str, Plan] = field(default_factory=dict)
    """The plan of each tradeoff, by its name. The page needs them all, and the tables none."""
    runs: Mapping[str, Verification] = field(default_factory=dict)
    """By the name of a tradeoff, or `order`."""
    asked: Plan | None = None
    """The plan that a user asked for, which the page opens with."""
    rewritten: Mapping[str, tuple[Graph, Costs]] = field(default_factory=dict)
    """By digest, the graphs of the plans that have tiles or merge updates."""

    @property
    def label(self) -> str:
        return f"{self.model} {self.mode} {self.batch_size}"


def last_solve(plan: Plan | None, *problems: str) -> Solve | None:
    return next((solve for solve in reversed(plan.solves) if solve.problem in problems), None) if plan else None


def headline_points(tradeoffs: Iterable[Tradeoff]) -> dict[str, Tradeoff]:
    """The point that each lever is known by: the deepest that aims to save at most half, or else its first."""
    chosen: dict[str, Tradeoff] = {}
    for point in sorted(tradeoffs, key=lambda point: point.saving):
        if point.saving <= HEADLINE_SAVING or point.lever not in chosen:
            chosen[point.lever] = point
    return {lever: chosen[lever] for lever in LEVERS if lever in chosen}
