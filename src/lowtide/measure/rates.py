"""Predicts an operator's time from the rates that measured ones have reached on this device."""

import statistics
from bisect import insort
from collections import defaultdict
from dataclasses import replace

from lowtide.core.costs import Roofline
from lowtide.core.graph import Operator

_TELLING_S = 1e-4
"""A shorter run is mostly the launch, and says little about a rate."""
_LARGEST = 3


class Rates:
    """A roofline for each operator type, from its largest measured ones; for another type, one from all of them."""

    def __init__(self, nominal: Roofline) -> None:
        self._nominal = nominal
        self._arithmetic: list[float] = []
        self._traffic: list[float] = []
        self._by_type: dict[str, list[tuple[float, float]]] = defaultdict(list)
        """Nominal and measured times, in rising order."""

    def add(self, operator: Operator, time_s: float) -> None:
        paper_s = self._nominal.time_s(operator)
        # A tiny operator that took long has stalled. At its rate, no large one would seem quick enough to measure.
        if time_s <= _TELLING_S or paper_s <= 2 * self._nominal.launch_s:
            return
        insort(self._by_type[operator.target], (paper_s, time_s))
        if operator.flops > 10 * operator.moved_bytes:
            insort(self._arithmetic, operator.flops / self._nominal.speedup(operator) / time_s)
        elif operator.moved_bytes and not operator.flops:
            insort(self._traffic, operator.moved_bytes / time_s)

    def time_s(self, operator: Operator) -> float:
        nominal = self._nominal
        if largest := self._by_type[operator.target][-_LARGEST:]:
            return nominal.time_s(operator) * statistics.median(real_s / paper_s for paper_s, real_s in largest)
        flops_per_s = statistics.median(self._arithmetic or [nominal.flops_per_s])
        bytes_per_s = statistics.median(self._traffic or [nominal.bytes_per_s])
        return replace(nominal, flops_per_s=flops_per_s, bytes_per_s=bytes_per_s).time_s(operator)
