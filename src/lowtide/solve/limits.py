"""What a solve may spend. One absolute deadline is passed down, so nested passes cannot add up past it."""

from dataclasses import dataclass, field, replace

from lowtide.core import interrupts
from lowtide.solve.compiled import clock_s


@dataclass(frozen=True)
class Limits:
    deadline_s: float
    """On `clock_s`, which stands still while a kernel is compiled or loaded."""
    solver: str | None = None
    """The Pyomo solver for the ILPs; None leaves them out."""
    order_gap: float = 0.005
    address_gap: float = 0.001
    overhead_gap: float = 0.01
    seed: int = 0
    _cuts: list[None] = field(default_factory=list, compare=False, repr=False)
    """Shared with all limits that are made from these."""

    @classmethod
    def after(cls, timeout_s: float, solver: str | None = None) -> "Limits":
        return cls(clock_s() + timeout_s, solver)

    @property
    def remaining_s(self) -> float:
        return max(0.0, self.deadline_s - clock_s())

    @property
    def expired(self) -> bool:
        """Ask only when there is more to do, since a yes counts as a cut."""
        interrupts.poll()
        if is_late := clock_s() >= self.deadline_s:
            self.note_cut()
        return is_late

    def note_cut(self) -> None:
        self._cuts.append(None)

    @property
    def cuts(self) -> int:
        """How often the clock has changed what a pass did. While it stays the same, equal inputs give equal results."""
        return len(self._cuts)

    def share(self, fraction: float) -> "Limits":
        """These limits, for a pass that may use this much of the time that is left."""
        return replace(self, deadline_s=clock_s() + fraction * self.remaining_s)
