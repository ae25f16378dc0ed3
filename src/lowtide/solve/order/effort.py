"""What one pass of ordering may spend, in positions or arcs visited."""

from dataclasses import dataclass

from lowtide.solve.limits import Limits

_CALL_VISITS = 2000
"""What Python costs around one call of a kernel."""
_VISIT_WORK = 25


@dataclass
class Effort:
    visits: int
    """What is left."""
    limits: Limits

    @property
    def spent(self) -> bool:
        return self.visits <= 0 or self.limits.expired

    def charge(self, visits: int, calls: int = 1) -> None:
        self.visits -= calls * _CALL_VISITS + visits
        self.limits.spend(_VISIT_WORK * (calls * _CALL_VISITS + visits))
