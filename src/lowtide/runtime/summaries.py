"""A program's plan as a person reads it, at the sizes of one call."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from lowtide.core.describe import Summary, as_json, describe
from lowtide.core.graph import Graph, allocation_bytes
from lowtide.core.simulate import eager_plan, with_instructions
from lowtide.planning.request import Outcome
from lowtide.runtime.program import UNLIMITED, Program


class _Deferred(Summary):
    """It has some figures at once, and works out the rest when one of them is read. A copy of it is whole."""

    def __init__(self, in_full: Callable[[], Summary], figures: Mapping[str, object]) -> None:
        vars(self).update(figures, _in_full=cache(in_full))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._in_full(), name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Summary) and as_json(self) == as_json(other)

    __hash__ = Summary.__hash__

    def __repr__(self) -> str:
        return repr(self._in_full())

    def __reduce__(self) -> tuple[Any, ...]:
        return copy, (self._in_full(),)


def summary_of(program: Program, sizes_bytes: np.ndarray, budget_bytes: int | None) -> Summary:
    """Its promise is the whole plan's, and costs nothing, so that it may be logged at every call."""
    figures: dict[str, object] = {}
    if program.origin.figures.arena_peak_bytes is not None:
        figures["arena_peak_bytes"] = program.promise_bytes
    if program.origin.quick and np.array_equal(sizes_bytes, program.sizes_bytes):
        figures |= program.origin.quick.headlines()
    return _Deferred(partial(_in_full, program, sizes_bytes, budget_bytes), figures)


def _in_full(program: Program, sizes_bytes: np.ndarray, budget_bytes: int | None) -> Summary:
    planned, room_bytes = program.origin.outcome(), program.origin.room_bytes
    graph, costs, plan, apart = planned.graph, planned.costs, planned.plan, planned.ungrouped or planned
    if planned.measured and np.array_equal(sizes_bytes, program.sizes_bytes):
        return describe(graph, costs, plan, budget_bytes, has_run=True)
    numbers = {at: number for at, number in enumerate(program.numbers.tolist()) if number >= 0}
    shares = {at: sizes_bytes[n] / max(1, room_bytes[n]) for at, n in numbers.items() if room_bytes[n] < UNLIMITED}
    usual = float(np.median([share for share in shares.values() if 0 < share < 1] or [1]))
    shares |= {at: usual for at, storage in enumerate(graph.storages) if storage.added}

    def resized(roomy: Graph) -> Graph:
        sizes = [round(storage.size_bytes * shares.get(at, 1)) for at, storage in enumerate(roomy.storages)]
        for each in roomy.operators:  # a tile's share is only a guess
            if each.overwrites is not None:
                sizes[roomy.values[each.makes[0]]] = sizes[roomy.values[each.overwrites]]
        pairs = zip(roomy.storages, sizes, strict=True)
        return replace(
            roomy, storages=tuple(replace(s, size_bytes=allocation_bytes(n, roomy.device)) for s, n in pairs)
        )

    graph, eager_peak_bytes = resized(graph), eager_plan(resized(apart.graph), apart.costs).eager_peak_bytes
    if graph.tiling:  # its figure is that of the call that was planned
        made = [n for at, n in numbers.items() if at not in graph.held_storages]
        growth = sizes_bytes[made].sum() / max(1, program.sizes_bytes[made].sum())
        eager_peak_bytes = round(graph.resident_bytes + growth * (eager_peak_bytes - graph.resident_bytes))
    actual = replace(
        with_instructions(graph, costs, plan, plan.instructions),
        eager_peak_bytes=eager_peak_bytes,
        arena_peak_bytes=plan.arena_peak_bytes,
        order_bound_bytes=0,
    )
    estimated = replace(costs, operators=tuple(replace(cost, measured=False) for cost in costs.operators))
    return describe(graph, estimated, actual, budget_bytes, has_run=True)


def without_calls(planned: Outcome) -> Outcome:
    """Only what a summary needs, since a step keeps many programs."""
    graph = replace(planned.graph, operators=tuple(replace(each, call=None) for each in planned.graph.operators))
    costs = replace(planned.costs, operators=tuple(replace(cost, requests=()) for cost in planned.costs.operators))
    apart = planned.ungrouped and without_calls(replace(planned.ungrouped, plan=planned.plan))
    return replace(planned, graph=graph, costs=costs, ungrouped=apart)
