"""What `planning.plan` is given, and what it gives. All of it is frozen, and none of it needs torch."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from lowtide.core.budget import Budget
from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan
from lowtide.core.simulate import eager_peak_bytes
from lowtide.solve.address import fits_one_block
from lowtide.solve.budgets import LOWEST_TIME_RATIO
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Levers

GPU_OWN_BYTES = 77 * 2**20
"""What `device.cuda` finds on an H100: the libraries' workspaces, and the allocator's unfilled pages."""
PYTHON_S = 2e-5
"""About what a model's Python, autograd and following take for each operator that they issue."""


class ArenaKind(Enum):
    NONE = auto()
    PAGES = auto()
    """It can give pages back during a step."""
    BLOCK = auto()


@dataclass(frozen=True)
class Target:
    """Where a plan is to run. Launch times and transfer rates come with the costs."""

    arena: ArenaKind = ArenaKind.PAGES
    is_asynchronous: bool = False
    """The host queues kernels, and the device may have to wait for it."""
    own_bytes: int = 0
    """What the device holds beside any step, unless the graph has a storage for that."""
    python_s: float = 0.0
    """The host's time for each operator that the step issues, where the device may wait for it."""
    runs_kernels: bool = False
    """Tiles can be tried here, and fused runs compiled. Elsewhere they are assumed to work."""

    @classmethod
    def named(cls, device: str, runs_kernels: bool = False) -> "Target":
        """As `optimize` finds such a device with its default settings."""
        if device == "cpu":
            return cls(runs_kernels=runs_kernels)
        return cls(ArenaKind.NONE, True, GPU_OWN_BYTES, PYTHON_S, runs_kernels)

    def places(self, graph: Graph, spill: bool) -> bool:
        """An arena that is one block cannot make room for tensors that come and go outside it."""
        return self.arena is ArenaKind.PAGES or (self.arena is ArenaKind.BLOCK and not spill and fits_one_block(graph))

    def completed(self, graph: Graph, costs: Costs) -> Costs:
        """With the host's time, and the device's own bytes in every workspace. A profile may have those already."""
        missing_bytes = self.own_bytes - min((cost.workspace_bytes for cost in costs.operators), default=0)
        if missing_bytes > 0:
            operators = (
                replace(each, workspace_bytes=each.workspace_bytes + missing_bytes) for each in costs.operators
            )
            costs = replace(costs, operators=tuple(operators))
        return replace(costs, python_s=self.python_s * _issued_count(graph)) if self.is_asynchronous else costs


def _issued_count(graph: Graph) -> int:
    """How many operators the step's Python has issued, before any were cut or fused."""
    fused = (name for fusion in (graph.tiling.fusions if graph.tiling else ()) for name in fusion.operators)
    return len({str(name).partition("/")[0] for name in (*fused, *(op.name for op in graph.operators))})


@dataclass(frozen=True)
class PlanRequest:
    budget: Budget
    limits: Limits
    """For each search."""
    levers: Levers = Levers()  # noqa: RUF009 (it is frozen)
    exact: bool = True
    tiles: bool = True
    fusion: bool = True
    """It counts only without `exact`."""
    slowdown: float = LOWEST_TIME_RATIO
    """What the budget "min" may cost."""
    earlier_peak_bytes: int = 0
    """A share is of eager's largest peak so far: half of a short last batch's peak may be less than the weights."""

    def budget_for(self, graph: Graph, costs: Costs) -> Budget:
        """With a share turned into bytes."""
        if self.budget.share is None:
            return self.budget
        return Budget(self.budget.resolve(max(self.earlier_peak_bytes, eager_peak_bytes(graph, costs))))


@dataclass(frozen=True)
class Outcome:
    graph: Graph
    """What the plan is for: in tiles, fused and with its updates merged. It may have room for larger batches too."""
    costs: Costs
    plan: Plan
    """Checked. If it does not fit, it is the lowest found."""
    budget_bytes: int | None = None
    measured: bool = True
    """False where its costs follow from those of another shape."""
    was_stopped: bool = False
    """By the clock, so equal inputs may give another plan."""
    tile_bytes: int = 0
    ungrouped: "Outcome | None" = None
    """Before its updates were merged. Only that graph knows eager's peak."""

    @property
    def fits(self) -> bool:
        return self.budget_bytes is None or self.plan.promise_bytes <= self.budget_bytes

    @property
    def minimum_bytes(self) -> int:
        """A budget that will do. One that eager meets always does."""
        return min(self.plan.promise_bytes, self.plan.eager_peak_bytes)
