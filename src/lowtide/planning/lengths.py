"""The longest sequence that a budget will hold, estimated from the graph of one batch."""

import math
from bisect import bisect_left
from dataclasses import replace

import numpy as np

from lowtide.core.graph import Graph, Role
from lowtide.ir.calls import views
from lowtide.planning.options import Options
from lowtide.planning.tiling import Level, levels
from lowtide.rewrite.stretch import Stretch
from lowtide.solve.quick.reach import Reach

_UNKNOWN_SHARE = 0.05
"""Of what the state leaves: for workspaces, and the arena's gaps."""
_FURTHEST = 8
"""Tiles are sought for at most this many times the length that fits without them."""


def longest_sequence(
    graph: Graph, rows: int, length: int, most: int, options: Options, other_bytes: int, may_pad: bool
) -> int:
    """Up to `most`. The graph is for `rows` sequences of `length`, and fits. `other_bytes` will be resident too."""
    stretch, budget_bytes = Stretch(graph, rows, length), (options.budget.size_bytes or 0) - other_bytes
    limit_bytes = budget_bytes - int(_UNKNOWN_SHARE * (budget_bytes - graph.resident_bytes))
    spill, mask_bytes = options.spill or options.may_spill, rows * _mask_item_bytes(graph, stretch) * may_pad

    def longest(level: Level, own_length: int, least: int) -> int:
        reach, powers = Reach(level.graph, level.costs), np.ones(len(level.graph.storages))
        powers[: len(graph.storages)] = stretch.powers

        def is_too_long(other: int) -> bool:
            sizes_bytes = np.minimum(reach.sizes_bytes * (other / own_length) ** powers, 2**48).astype(np.int64)
            return not reach.fits(limit_bytes - mask_bytes * other**2, spill, sizes_bytes)

        return least + bisect_left(range(least + 1, most + 1), True, key=is_too_long) if is_too_long(most) else most

    if (found := longest(Level(graph), length, length)) == most:
        return most
    factor = math.ceil(min(most, _FURTHEST * found) / length)
    *_, finest = levels(stretch.by(factor), options.exact)
    return longest(finest, factor * length, found) if finest.graph.tiling else found


def _mask_item_bytes(graph: Graph, stretch: Stretch) -> int:
    """For each pair of tokens, what a padded batch will add to one that had no padding, and so no mask."""
    fused = [each for each in graph.operators if "scaled_dot_product" in each.target]
    if not fused or any(stretch.powers[graph.values[value]] > 1 for each in fused for value in each.reads):
        return 0
    return 1 + next(views(fused[0].call)).layout.item_bytes  # as flags, and as numbers


def without_new_gradients(graph: Graph) -> tuple[Graph, int]:
    """As in a later batch of an accumulation, which adds to gradients that are resident throughout; and their bytes."""
    made = {value for value in graph.outputs if graph.values[value] not in graph.held_storages}
    gradients = {value for value in made if graph.storages[graph.values[value]].role is Role.GRADIENT}
    outputs = tuple(value for value in graph.outputs if value not in gradients)
    return replace(graph, outputs=outputs), sum(
        graph.sizes_bytes[value] for value in gradients if graph.values[value] not in graph.away
    )
