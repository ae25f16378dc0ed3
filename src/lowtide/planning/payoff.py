"""Decides when a path has earned a search. It goes by predicted times, never by the clock."""

from collections.abc import Hashable

from lowtide.planning.store import keep_latest

_BUILDING_S, _SEARCHING_S = 1e-3, 5e-3
"""For each operator: to make a whole graph and fit a known schedule to it, and to search for one."""
_HORIZON, _SHARE_FOR_SIZES = 100, 0.1
"""A step is taken to run this many more calls on the present path. If that has had a search, its sizes vary, and only
this share of those calls will have the present ones."""
_FREE_VISITS, _SMALL_NODES = 8, 400
_MAX_PATHS = 1024


class Payoff:
    """A *visit* is one use of the planner that searches, whether or not it has to."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._visits = timeout_s, 0
        self._lost_s: dict[Hashable, float] = {}
        """By path, what a search would have saved since the last visit."""
        self._searched: dict[Hashable, None] = {}

    def is_free(self, node_count: int, asks_for_search: bool) -> bool:
        """A step's first few visits need not pay, if they are short or only a search gives what was asked for."""
        return self._visits < _FREE_VISITS and (asks_for_search or node_count <= _SMALL_NODES)

    def pays(self, path: Hashable, operator_count: int, saving_s: float) -> bool:
        cost_s, calls = _BUILDING_S * operator_count, _HORIZON * _SHARE_FOR_SIZES
        if path not in self._searched:
            cost_s, calls = cost_s + min(self._timeout_s, _SEARCHING_S * operator_count), _HORIZON
        return self._lost_s.get(path, 0) + calls * saving_s > cost_s

    def note_call(self, path: Hashable, saving_s: float) -> None:
        keep_latest(self._lost_s, path, self._lost_s.pop(path, 0) + saving_s, _MAX_PATHS)

    def note_visit(self, path: Hashable) -> None:
        self._visits += 1
        self._lost_s.pop(path, None)
        keep_latest(self._searched, path, None, _MAX_PATHS)
