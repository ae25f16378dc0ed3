"""Cuts chains of large operators into tiles, which the solvers then order, recompute and spill like any operator.

`find_tiling` chooses the cuts, and `tiled` makes them. A `Tiling` names operators and dimensions and no sizes, so it
can serve other batches too, wherever `holds` says so.
"""

from collections.abc import Sequence
from dataclasses import replace

from lowtide.core.costs import ROOFLINES, Cost, Costs, estimate
from lowtide.core.graph import Cut, Graph, Narrowing, Operator, Tiling
from lowtide.core.simulate import eager_peak_bytes
from lowtide.rewrite.overwrites import allow_overwrites
from lowtide.rewrite.tiles import buffers, columns, losses, renewals
from lowtide.rewrite.tiles.emit import cut_up
from lowtide.rewrite.tiles.exactness import Tester, keeps_bits
from lowtide.rewrite.tiles.members import members_of
from lowtide.rewrite.tiles.search import Finder
from lowtide.rewrite.tiles.updates import find_row_updates, split_updates

_TILES_FOR_COLUMNS = 24
"""Tiles this much smaller than the gradient of the logits gain nothing while that is whole."""
Links = tuple[tuple[bool, ...], ...]
"""For each operator of a cut, which of its tensors are in tiles."""


def find_tiling(graph: Graph, tile_bytes: int, tester: Tester | None, least_bytes: int = 0) -> Tiling | None:
    """Tiles of about this size, for tensors of twice that and of `least_bytes`. None if nothing can be cut.

    With no `tester` they may round differently.
    """
    narrowings = tuple(buffers.find_narrowings(graph, 2 * tile_bytes, tester))
    taken = {name for each in narrowings for name in each.operators}
    renewed = tuple(renewals.find_renewals(graph, 2 * tile_bytes, taken))
    split = losses.split_losses(
        renewals.renew(graph, renewed), lambda loss: graph.sizes_bytes[loss.reads[0]] > tile_bytes
    )

    def is_large(product: Operator) -> bool:
        return max(split.sizes_bytes[value] for value in product.reads) >= _TILES_FOR_COLUMNS * tile_bytes

    for each in (columns.redo_by_columns(split, is_large) if tester else split, split):
        cuts = tuple(Finder(each, tile_bytes, tester, taken).cuts(max(least_bytes, 2 * tile_bytes)))
        again = {str(operator.name) for operator in each.operators if str(operator.name).endswith(columns.AGAIN)}
        if again <= {name for cut in cuts for name in cut.operators}:
            break
    if not cuts and not narrowings:
        return None
    exact = tester is not None
    names = {name for cut in cuts for name in cut.operators}
    narrowings += tuple(each for each in renewed if not names.isdisjoint(each.operators))
    return Tiling(cuts, narrowings, exact, updates=tuple(find_row_updates(graph, tile_bytes, exact)))


def operators_of(graph: Graph, tiling: Tiling) -> list[tuple[Cut | Narrowing, list[Operator]]]:
    """Each of its parts, with the whole operators that it replaces."""
    whole, prepared = ({each.name: each for each in own.operators} for own in (graph, _prepared(graph, tiling)))
    parts: list[Cut | Narrowing] = [*tiling.cuts, *tiling.narrowings]
    return [(part, [(prepared if isinstance(part, Cut) else whole)[name] for name in part.operators]) for part in parts]


def links_of(part: Cut | Narrowing, operators: Sequence[Operator], tester: Tester | None) -> Links | None:
    """None if these sizes do not allow this part, or would change the bits. `operators` may be its first few.

    Sizes that give equal links give tiled graphs of one structure.
    """
    if isinstance(part, Narrowing):
        return () if (renewals.holds(operators) if part.renewed else buffers.holds(part, operators, tester)) else None
    members = members_of(part, operators)
    if members is None or not all(member.can_write for member in members):
        return None
    if tester and not all(keeps_bits(member, part, tester) for member in members):
        return None
    return tuple(member.in_tiles for member in members)


def holds(graph: Graph, tiling: Tiling, tester: Tester | None) -> bool:
    """For a graph with the structure of the one that it was found for."""
    try:
        by_name = {operator.name: operator for operator in graph.operators}
        if not all(renewals.holds([by_name[name] for name in each.operators]) for each in _renewed(tiling)):
            return False
        parts = operators_of(graph, tiling)
    except KeyError:  # a file's tiling may name anything
        return False
    return all(operators and links_of(part, operators, tester) is not None for part, operators in parts)


def tiled(graph: Graph, tiling: Tiling) -> Graph:
    costs = tile_costs(graph)
    peak_bytes, graph = eager_peak_bytes(graph, costs), _prepared(graph, tiling)
    by_name = {operator.name: operator for operator in graph.operators}
    cuts = [(cut, members_of(cut, [by_name[name] for name in cut.operators]) or []) for cut in tiling.cuts]
    graph = buffers.narrow(graph, [each for each in tiling.narrowings if not each.renewed])
    graph = split_updates(allow_overwrites(cut_up(graph, cuts)), tiling.updates)
    added_time = max(0.0, tile_costs(graph).total_s / costs.total_s - 1)
    return replace(graph, tiling=replace(tiling, eager_peak_bytes=peak_bytes, added_time=added_time))


def tile_costs(graph: Graph) -> Costs:
    """Estimates for comparing tile sizes. A product's traffic adds to its time, as each tile packs the weight."""
    costs = estimate(graph)
    bytes_per_s, pairs = ROOFLINES[costs.device].bytes_per_s, zip(graph.operators, costs.operators, strict=True)
    operators = (Cost(cost.time_s + bool(op.flops) * op.moved_bytes / bytes_per_s) for op, cost in pairs)
    return replace(costs, operators=tuple(operators))


def _renewed(tiling: Tiling) -> list[Narrowing]:
    return [each for each in tiling.narrowings if each.renewed]


def _prepared(graph: Graph, tiling: Tiling) -> Graph:
    names = {name for cut in tiling.cuts for name in cut.operators}
    split = losses.split_losses(
        renewals.renew(graph, _renewed(tiling)), lambda loss: f"{loss.name}{losses.ROWS}" in names
    )
    return columns.redo_by_columns(split, lambda product: f"{product.name}{columns.AGAIN}" in names)
