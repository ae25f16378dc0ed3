"""A plan in near-linear time: the listed order if it fits, and otherwise greedy recomputation. It never spills."""

from dataclasses import dataclass, replace

import numpy as np

from lowtide.core.structure import MOVABLE, NONE, ArrayPlan, Bytes, Indices, Schedule, Structure
from lowtide.solve import address
from lowtide.solve.limits import WORK_PER_S, Limits
from lowtide.solve.pack.packer import layout_work
from lowtide.solve.quick.greedy import Seconds, early_updates, recomputing
from lowtide.solve.quick.lifetimes import Lifetimes, lifetimes, live_bytes

_GAP_ROOMS = 0.02, 0.05, 0.12
"""The share of what the state leaves that is left for the arena's gaps, and what is tried if that was too little."""
_LAYOUTS = 3
"""How many orders first fit may try. The packer's search never starts."""


@dataclass(frozen=True)
class Demands:
    """What a structure needs at one call's sizes."""

    structure: Structure
    sizes_bytes: Bytes
    """By storage."""
    workspaces_bytes: Bytes
    times_s: Seconds
    """By operator, as the workspaces are."""


def quick_plan(demands: Demands, limit_bytes: int, unit_bytes: int | None, recompute: bool = True) -> ArrayPlan | None:
    """Within the limit. With no `unit_bytes` to align them to, its tensors get no addresses."""
    structure = demands.structure
    orders = [np.arange(len(structure.flags), dtype=np.int32)]
    listed = _unplaced(demands, orders[0])
    if listed[0].peak_bytes <= limit_bytes and (plan := _placed(demands, *listed, limit_bytes, unit_bytes)):
        return plan
    if (structure.flags & MOVABLE).any():
        early = early_updates(structure)
        # Where updates can barely move, as after clipping, their place makes no difference.
        orders += [early] * bool(np.abs(early - orders[0]).max() > np.count_nonzero(structure.flags & MOVABLE))
    state_bytes = int(demands.sizes_bytes[structure.storages[structure.producers == NONE]].sum())
    for room in _GAP_ROOMS if unit_bytes else (0,):
        target_bytes = limit_bytes - int(room * max(0, limit_bytes - state_bytes))
        terms = demands.sizes_bytes, demands.workspaces_bytes, demands.times_s, target_bytes
        found = [runs for order in orders if (runs := recomputing(structure, order, *terms)) is not None]
        if not (found := [runs for runs in found if recompute or len(runs) == len(orders[0])]):
            return None
        runs = min(found, key=lambda each: demands.times_s[each].sum())
        if plan := _placed(demands, *_unplaced(demands, runs), limit_bytes, unit_bytes):
            return plan
    return None


def lowest_order(demands: Demands, unit_bytes: int | None) -> ArrayPlan:
    """It repeats nothing."""
    orders = np.arange(len(demands.times_s), dtype=np.int32), early_updates(demands.structure)
    plan, lives = min((_unplaced(demands, order) for order in orders), key=lambda each: each[0].peak_bytes)
    return _placed(demands, plan, lives, None, unit_bytes) or plan


def _unplaced(demands: Demands, runs: Indices) -> tuple[ArrayPlan, Lifetimes]:
    zeros, none = np.zeros(len(runs), np.int32), np.full(len(runs), NONE)
    lives = lifetimes(demands.structure, schedule := Schedule(zeros, runs, zeros, demands.workspaces_bytes[runs]))
    live = live_bytes(*_blocks(demands, schedule, lives), len(runs))
    return ArrayPlan(schedule, np.full(len(lives.values), NONE), none, none, {}, int(live.max()), None), lives


def _blocks(demands: Demands, schedule: Schedule, lives: Lifetimes) -> tuple[Indices, Indices, Bytes]:
    """The first moment, the last and the size of each: those of the copies, and then each instruction's workspace."""
    heads, moments = lives.heads, np.arange(len(schedule.indices), dtype=np.int32)
    sizes_bytes = demands.sizes_bytes[demands.structure.storages[lives.values[heads]]]
    first, last = np.append(lives.born[heads], moments), np.append(lives.last[heads], moments)
    return first, last, np.append(sizes_bytes, schedule.workspaces_bytes)


def _placed(
    demands: Demands, plan: ArrayPlan, lives: Lifetimes, limit_bytes: int | None, unit_bytes: int | None
) -> ArrayPlan | None:
    count, heads = len(plan.schedule.indices), lives.heads
    if not unit_bytes or not count:
        return plan
    first, last, sizes_bytes = _blocks(demands, plan.schedule, lives)
    is_inside = (first >= 0) & (last < count)
    packed = is_inside & (sizes_bytes > 0)
    outside_bytes = live_bytes(first[~is_inside], last[~is_inside], sizes_bytes[~is_inside], count)
    spans = np.array([first[packed], last[packed] + 1, sizes_bytes[packed]], np.int64)
    gap = min(0.1, limit_bytes / max(1, plan.peak_bytes) - 1) if limit_bytes else 0.03
    limits = replace(Limits.after(_LAYOUTS * layout_work(spans.shape[1]) / WORK_PER_S), address_gap=gap)
    layout = address.lay_out(spans, outside_bytes, unit_bytes, limits, limit_bytes)
    if limit_bytes and layout.promise_bytes > limit_bytes:
        return None
    by_block, by_copy, releases = np.where(is_inside, 0, NONE), np.empty_like(plan.offsets), np.full(count, NONE)
    by_block[packed] = layout.offsets * unit_bytes
    by_copy[heads], releases[list(layout.releases)] = by_block[: len(heads)], list(layout.releases.values())
    workspaces = np.where(plan.schedule.workspaces_bytes > 0, by_block[len(heads) :], NONE)
    return ArrayPlan(
        plan.schedule, by_copy[lives.blocks], workspaces, releases, {}, plan.peak_bytes, layout.promise_bytes
    )
