"""What a pass may spend. Work is counted, so a run that meets no deadline repeats exactly."""

from dataclasses import dataclass

from lowtide.solve.limits import Limits

_CALL_WORK = 2000
"""What Python costs around one call of a kernel."""


@dataclass
class Effort:
    work: int
    """What is left, in positions or arcs visited."""
    limits: Limits

    @property
    def spent(self) -> bool:
        return self.work <= 0 or self.limits.expired

    def charge(self, work: int) -> None:
        self.work -= _CALL_WORK + work
