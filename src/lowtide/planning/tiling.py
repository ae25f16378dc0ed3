"""Decides whether to cut a graph into tiles, and how small they are.

This comes before any kernel is measured, since the whole ones may not fit. A few tile sizes are compared on
estimated costs, each with a short run of the solvers, so tiles are weighed together with recomputation and spills.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from lowtide.core.budget import Budget
from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan
from lowtide.core.progress import working
from lowtide.core.simulate import eager_plan
from lowtide.ir.calls import Trial
from lowtide.measure.trials import same_bits
from lowtide.rewrite.tiles import find_tiling, tile_costs, tiled
from lowtide.rewrite.tiles.exactness import Tester
from lowtide.solve.budgets import LOWEST_TIME_RATIO
from lowtide.solve.limits import Limits
from lowtide.solve.order import reorder
from lowtide.solve.quick.greedy import replanned
from lowtide.solve.quick.reach import Reach
from lowtide.solve.remat import Levers, Search

_STEP = 4
"""Each tile size is this many times smaller than the one before."""
_LEAST_TILE_BYTES, _LEAST_SHARE_OF_STATE = 2**16, 1 / 128
_WORTHWHILE_BYTES, _WORTHWHILE_TIME = 0.04, 0.02
_MOST_ADDED_OPERATORS = 12_000
_TENSORS_AT_ONCE = 6
"""About how many of its large tensors a layer's backward needs."""
_STATE_BESIDE_SPILLS = 0.25
_ROOMY = 0.25
"""Once the largest operator takes this share of the room that a budget leaves, smaller tiles gain nothing."""
_UNKNOWN_WORKSPACES = 0.05
"""Estimated costs have none, so this share of that room is left for them."""
_EFFORT = 0.1
_OPERATOR_BYTES = 12_000
"""The Python objects of one operator in a step's plans. On the CPU they take the same memory as tensors do."""
_SMALL_STATE_BYTES = 2**25
"""Below this the process's own memory dwarfs any plan's, so only the promise is compared."""


@dataclass(frozen=True)
class Level:
    graph: Graph
    tile_bytes: int = 0
    least_bytes: int = 0
    """Smaller tensors are not worth cutting, beside those that stay whole."""

    @cached_property
    def operator_bytes(self) -> int:
        """What its largest operator needs beside the state."""
        graph = self.graph
        needs = (
            sum(
                graph.storages[at].size_bytes
                for at in {graph.values[v] for v in op.reads + op.makes} - graph.held_storages
            )
            for op in graph.operators
        )
        return max(needs, default=0)

    @property
    def crowded_bytes(self) -> int:
        """With the tiles that wait meanwhile."""
        return self.operator_bytes + 2 * self.tile_bytes * bool(self.graph.tiling and self.graph.tiling.cuts)

    @cached_property
    def costs(self) -> Costs:
        return tile_costs(self.graph)


def assume_same_bits(_: Trial) -> bool:
    """For estimated costs, where no kernel may run."""
    return True


def levels(graph: Graph, exact: bool, state_share: float = 1.0, least_bytes: int = 0) -> Iterator[Level]:
    """The graph itself, and then ever smaller tiles for as long as they lower its largest operator.

    Libraries are assumed to keep the bits. A gain is judged beside `state_share` of the state. No tensor below
    `least_bytes` is cut.
    """
    yield (kept := Level(graph))
    if graph.tiling or any(operator.call is None for operator in graph.operators):
        return
    state_bytes = graph.resident_bytes * state_share
    tile_bytes = max((graph.sizes_bytes[v] for op in graph.operators for v in op.makes), default=0)
    misses = 0
    while misses < 2 and (tile_bytes := tile_bytes // _STEP) >= max(
        _LEAST_TILE_BYTES, _LEAST_SHARE_OF_STATE * state_bytes
    ):
        cut_bytes = max(least_bytes, kept.operator_bytes // (_STEP * _TENSORS_AT_ONCE))
        level = _level(graph, tile_bytes, cut_bytes, exact) or kept
        if level.operator_bytes // _TENSORS_AT_ONCE > max(level.least_bytes, 2 * tile_bytes):
            level = _level(graph, tile_bytes, level.operator_bytes // _TENSORS_AT_ONCE, exact) or kept
        misses += 1
        if state_bytes + level.crowded_bytes <= (1 - _WORTHWHILE_BYTES) * (state_bytes + kept.crowded_bytes):
            misses = 0
            yield (kept := level)


def _level(graph: Graph, tile_bytes: int, least_bytes: int, exact: bool) -> Level | None:
    tiling = find_tiling(graph, tile_bytes, assume_same_bits if exact else None, least_bytes)
    if not tiling or sum(len(cut.operators) * cut.count for cut in tiling.cuts) > _MOST_ADDED_OPERATORS:
        return None
    return Level(tiled(graph, tiling), tile_bytes, least_bytes)


def choose(
    graph: Graph,
    budget: Budget,
    exact: bool,
    spill: bool,
    limits: Limits,
    tile_bytes: int | None,
    known: Sequence[Level] | None,
) -> list[Level]:
    """What to plan, and what to plan if that does not fit. `budget` is in bytes; resolve a share first.

    `tile_bytes` is what was chosen for the same request before, and `known` is what `levels` gave.
    """
    whole = Level(graph)
    if budget == Budget() or tile_bytes == 0 or (budget.size_bytes and _fits_as_it_is(whole, budget.size_bytes)):
        return [whole]
    with working("choosing tiles"):
        found = list(known or levels(graph, exact, _STATE_BESIDE_SPILLS if spill else 1.0))
        if budget.size_bytes:
            found = _with_half_steps(found, budget.size_bytes - graph.resident_bytes * (not spill), exact)
        best = next((level for level in found if level.tile_bytes == tile_bytes or len(found) == 1), None)
        if budget.size_bytes is None:
            return [best or _lowest(found, spill, limits)]
        best = best or _fastest(found, budget.size_bytes, spill, limits)
    return [best] if best is found[-1] else [best, found[-1]]


def _with_half_steps(found: list[Level], room_bytes: int, exact: bool) -> list[Level]:
    """Where the room is tight, the size between two levels may be the largest that leaves enough of it."""
    both = found[:1]
    for coarse, fine in pairwise(found):
        is_tight = coarse.crowded_bytes > room_bytes / 2 and fine.crowded_bytes < room_bytes
        if (
            is_tight
            and coarse.tile_bytes
            and (half := _level(found[0].graph, 2 * fine.tile_bytes, 2 * fine.least_bytes, exact))
        ):
            both.append(half)
        both.append(fine)
    return both


def inexact_would_fit(graph: Graph, exact: Graph, budget_bytes: int, spill: bool) -> bool:
    """Whether tiles that round differently are smaller than those of `exact`, and a quick look finds them a plan."""
    *_, finest = levels(graph, exact=False)
    is_smaller = finest.crowded_bytes < Level(exact).crowded_bytes / 2
    return is_smaller and Reach(finest.graph, finest.costs).fits(_target_bytes(graph, budget_bytes), spill)


def with_small_operators(graph: Graph, budget_bytes: int | None, exact: bool) -> Graph:
    """For work that runs once, so no solver is asked. With no budget in bytes, it gets the smallest tiles."""
    for level in levels(graph, exact):
        if budget_bytes and _fits_as_it_is(level, budget_bytes):
            break
    return confirmed(graph, level, budget_bytes)


def _fits_as_it_is(level: Level, budget_bytes: int) -> bool:
    return eager_plan(level.graph, level.costs).peak_bytes <= _target_bytes(level.graph, budget_bytes)


def _target_bytes(graph: Graph, budget_bytes: int) -> int:
    return budget_bytes - int(_UNKNOWN_WORKSPACES * max(0, budget_bytes - graph.resident_bytes))


def _lowest(found: list[Level], spill: bool, limits: Limits) -> Level:
    """The largest tiles that give about the lowest peak."""
    most_s, searches = LOWEST_TIME_RATIO * found[0].costs.total_s, _searches(found, spill)

    def objects_bytes(level: Level) -> int:
        is_shared = level.graph.device == "cpu" and level.graph.resident_bytes > _SMALL_STATE_BYTES
        return _OPERATOR_BYTES * len(level.graph.operators) * is_shared

    best, lowest_bytes = found[-1], math.inf
    unsolved_bytes = eager_plan(best.graph, best.costs).peak_bytes + objects_bytes(best)
    if searches[-2].floor.size_bytes + objects_bytes(found[-2]) > (1 + _WORTHWHILE_BYTES) * unsolved_bytes:
        return best
    cuts, floors_bytes = limits.cuts, {}
    for level, search in zip(found[::-1], searches[::-1], strict=True):
        floors_bytes[level.tile_bytes] = search.floor.size_bytes
        enough_bytes = (1 + _WORTHWHILE_BYTES / 2) * lowest_bytes
        if search.floor.size_bytes + objects_bytes(level) <= enough_bytes:
            share = limits.share(0.5)
            peak_bytes = search.descend(_start(level, share), share, most_s, _EFFORT).peak_bytes + objects_bytes(level)
            best = level if peak_bytes <= enough_bytes else best
            lowest_bytes = min(lowest_bytes, peak_bytes)
    if limits.cuts == cuts:
        return best
    # Searches that were cut short only show which had more time. Tiles that lower no floor would slow the real one too.
    return next(level for level in found if floors_bytes[level.tile_bytes] <= floors_bytes[best.tile_bytes])


def _fastest(found: list[Level], budget_bytes: int, spill: bool, limits: Limits) -> Level:
    """The largest tiles that are about the fastest."""
    target_bytes = _target_bytes(found[0].graph, budget_bytes)
    room_bytes = target_bytes - found[0].graph.resident_bytes * (not spill)
    roomy = next((at for at, level in enumerate(found) if level.crowded_bytes <= _ROOMY * room_bytes), len(found) - 1)
    pairs = zip(found[: roomy + 1], _searches(found[: roomy + 1], spill), strict=True)
    possible = [(level, search) for level, search in pairs if search.floor.size_bytes <= target_bytes]
    if len(possible) < 2:
        return found[roomy]
    best, best_s = next((each for each, _ in possible if each.crowded_bytes <= room_bytes / 2), found[roomy]), math.inf
    nearly_bytes = budget_bytes + _UNKNOWN_WORKSPACES * room_bytes  # the real search has more time
    for at, (level, search) in enumerate(possible):
        if level.costs.total_s < (1 - _WORTHWHILE_TIME) * best_s:
            share = limits.share(1 / (len(possible) - at))
            start = _start(level, share)  # from a greedy plan, so that a short search still tells what this size costs
            start = replanned(level.graph, level.costs, start, target_bytes) or start
            plan = search.fit(start, target_bytes, share, _EFFORT)
            if plan.peak_bytes <= nearly_bytes and plan.time_s < (1 - _WORTHWHILE_TIME) * best_s:
                best, best_s = level, plan.time_s
    return best


def _searches(found: list[Level], spill: bool) -> list[Search]:
    return [Search(level.graph, level.costs, Levers(spill=spill)) for level in found]


def _start(level: Level, limits: Limits) -> Plan:
    return reorder(level.graph, level.costs, limits.share(0.5), quick=True)


def tester_within(room_bytes: int) -> Tester:
    """A cut that cannot be tried in this much memory is not used."""
    return lambda trial: bool(same_bits(trial, room_bytes))


def confirmed(graph: Graph, level: Level, budget_bytes: int | None) -> Graph:
    """The level's graph, with only the cuts that were seen to keep the bits on this device."""
    wanted = level.graph.tiling
    if level.graph is graph or wanted is None or not wanted.exact:
        return level.graph
    room_bytes = budget_bytes - graph.resident_bytes if budget_bytes else level.crowded_bytes
    tiling = find_tiling(graph, level.tile_bytes, tester_within(room_bytes), level.least_bytes)
    if tiling == wanted.recipe():
        return level.graph
    return tiled(graph, tiling) if tiling else graph
