"""What each operator and transfer costs on one device, and whether that was measured."""

import math
from dataclasses import dataclass
from functools import cached_property

from lowtide.core.errors import InputError
from lowtide.core.graph import Graph, Operator

BUSY = "estimated (busy machine)"


@dataclass(frozen=True, slots=True)
class Request:
    """One allocation that a kernel makes, and where it belongs."""

    size_bytes: int
    result: int | None = None
    """The position in `Operator.makes` of the storage that holds it; None for the workspace."""
    offset_bytes: int | None = 0
    """Its place within that block; None if it outlives the operator and must stay outside the arena."""


@dataclass(frozen=True, slots=True)
class Cost:
    time_s: float
    workspace_bytes: int = 0
    measured: bool = False
    requests: tuple[Request, ...] = ()
    shortcut_s: float | None = None
    """The time of a recomputation, where it can reuse a few numbers from the first run."""
    launch_s: float = 0.0
    """What it takes the host to queue it, on a device that works beside the host."""

    @property
    def rerun_s(self) -> float:
        return self.time_s if self.shortcut_s is None else self.shortcut_s

    @property
    def placed_bytes(self) -> int:
        """How much of its workspace its requests lie in. The rest is for memory that it takes from the system."""
        placed = (
            r.offset_bytes + r.size_bytes for r in self.requests if r.result is None and r.offset_bytes is not None
        )
        return max(placed, default=0)

    @property
    def result_requests(self) -> set[int]:
        """The places of the requests that are its results. A temporary may borrow a result's bytes before it."""
        return set({r.result: at for at, r in enumerate(self.requests) if r.result is not None}.values())


@dataclass(frozen=True, slots=True)
class Transfers:
    """The default is MODeL's: 16 GB/s each way, with no overlap."""

    spill_bytes_per_s: float = 16e9
    fetch_bytes_per_s: float = 16e9
    latency_s: float = 0.0
    overlap: bool = False
    """Transfers run beside compute, one at a time in each direction."""
    refault_bytes_per_s: float = 2e9
    """How fast released arena pages come back."""
    measured: bool = False
    shares_cores: bool = False
    """They run beside compute on a CPU with no core to spare, and so take as much time from it as if they blocked."""

    @property
    def can_hide(self) -> bool:
        return self.overlap and not self.shares_cores

    def spill_s(self, size_bytes: int) -> float:
        return self.latency_s + size_bytes / self.spill_bytes_per_s

    def fetch_s(self, size_bytes: int) -> float:
        return self.latency_s + size_bytes / self.fetch_bytes_per_s


@dataclass(frozen=True)
class Costs:
    graph_digest: str
    operators: tuple[Cost, ...]
    transfers: Transfers = Transfers()
    device: str = "cpu"
    hardware: str = ""
    python_s: float = 0.0
    """An estimate of what the step's own Python takes, beside the launches."""
    was_busy: bool = False
    """Other work had the cores, so some times were worked out from runs on one thread. Workspaces are as measured."""

    def __post_init__(self) -> None:
        for index, cost in enumerate(self.operators):
            if not 0 <= cost.rerun_s <= cost.time_s < math.inf or min(cost.workspace_bytes, cost.launch_s) < 0:
                raise InputError(f"operator {index} has a negative or infinite cost, or a shortcut that is slower")
        rates = self.transfers.spill_bytes_per_s, self.transfers.fetch_bytes_per_s, self.transfers.refault_bytes_per_s
        if not all(rate > 0 for rate in rates):
            raise InputError("transfer rates must be above zero")

    @cached_property
    def total_s(self) -> float:
        """The time of one run of every operator."""
        return math.fsum(cost.time_s for cost in self.operators)

    @property
    def basis(self) -> str:
        """`measured`, `estimated`, or `partly estimated` where some operators could not be run; or `BUSY`."""
        if self.was_busy:
            return BUSY
        measured = {cost.measured for cost in self.operators}
        return "partly estimated" if len(measured) == 2 else "measured" if True in measured else "estimated"


@dataclass(frozen=True, slots=True)
class Roofline:
    """Time as a launch cost, plus arithmetic or memory traffic, whichever takes longer."""

    flops_per_s: float
    bytes_per_s: float
    launch_s: float
    link_bytes_per_s: float = 1e9
    """What one rank can send to the others."""
    narrow_speedup: float = 1.0
    """How much faster arithmetic is on 16 bits."""

    def speedup(self, operator: Operator) -> float:
        return self.narrow_speedup if operator.flops and operator.call and operator.call.is_narrow else 1.0

    def time_s(self, operator: Operator) -> float:
        if operator.communicates:
            return self.launch_s + operator.moved_bytes / (operator.link_bytes_per_s or self.link_bytes_per_s)
        flops_per_s = self.flops_per_s * self.speedup(operator)
        return self.launch_s + max(operator.flops / flops_per_s, operator.moved_bytes / self.bytes_per_s)


ROOFLINES = {"cpu": Roofline(1e11, 2e10, 5e-6), "cuda": Roofline(5e13, 2e12, 4e-6, 5e10, narrow_speedup=12)}
"""What kernels reach on a small CPU and on an H100."""
_TRANSFERS = {"cpu": Transfers(), "cuda": Transfers(50e9, 50e9, overlap=True)}


def estimate(graph: Graph, device: str | None = None) -> Costs:
    """Costs with no kernel run: roofline times, and no workspaces. They are for the graph's own device by default."""
    device = device or graph.device.partition(":")[0]
    operators = tuple(Cost(ROOFLINES[device].time_s(operator)) for operator in graph.operators)
    return Costs(graph.digest, operators, _TRANSFERS[device], device)
