"""Which storages may have a home, which of those may be streamed, and what a choice makes of a graph and its costs."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from lowtide.core.costs import Costs
from lowtide.core.graph import COLLECTIVE, LEAST_HOME_BYTES, Graph, Homes, Operator, Role
from lowtide.ir.calls import RELEASE, KernelCall, UpdateCall, View, views

LOOKUP = "aten.embedding.default"
PIECES = 16
"""A streamed storage comes in about this many."""
_ROWS = 64
_TURNS = Role.OPTIMIZER_STATE, Role.GRADIENT, Role.PARAMETER, Role.BUFFER
"""What a step moves least often goes first."""


@dataclass(frozen=True)
class HomeChoices:
    possible: tuple[int, ...] = ()
    """Storages, in the order in which they go home."""
    taken: frozenset[int] = frozenset()
    """Those of them that are at home already, and stay there."""
    room_bytes: float = math.inf
    """What the homes and the spills may take together."""


def choices_in(graph: Graph, roles: dict[int, Role] | None = None, taken: Collection[int] = ()) -> HomeChoices:
    """`roles` has the storages that a real call can move. Otherwise they are told by their own roles."""
    if graph.has_gathers:  # other ranks may ask for a shard at any moment
        return HomeChoices()
    lasting = {graph.values[value] for value in graph.outputs} | dropped(graph)
    if roles is None:
        roles = {
            at: each.role for at, each in enumerate(graph.storages) if each.role in _TURNS and not each.eager_keeps
        }
    barred = {graph.values[value] for operator in graph.operators for value in _written_unseen(operator)}
    possible = [at for at in roles.keys() & lasting - barred if graph.storages[at].size_bytes >= LEAST_HOME_BYTES]
    possible.sort(key=lambda at: (_TURNS.index(roles[at]), -at))
    return HomeChoices(tuple(possible), frozenset(taken).intersection(possible))


def dropped(graph: Graph) -> set[int]:
    """What the step lets go of unused, such as the gradients of the step before. At home it needs no transfer."""
    return {graph.values[value] for each in graph.operators if each.target == RELEASE for value in each.reads}


def _written_unseen(operator: Operator) -> list[int]:
    """What it changes with no new value, or after it has returned."""
    if operator.target.startswith(COLLECTIVE):
        return list(operator.reads)
    call = operator.call
    statistics = [call.args[at] for at in call.first_run_only] if isinstance(call, KernelCall) else []
    return [each.value for each in statistics if isinstance(each, View)]


def rows_of(call: UpdateCall) -> int:
    """How many an update of streamed storages takes at a time."""
    return call.rows or _ROWS * max(1, call.members[0].parameter.layout.shape[0] // (_ROWS * PIECES))


def streamable(graph: Graph, most_bytes: float, splits: Callable[[UpdateCall, int], bool]) -> set[int]:
    """The state that is only looked up or updated, by an operator which would need more than this with all of it whole.

    `splits` says whether an update may run this many rows at a time.
    """
    wanted, barred = set[int](), set[int]()
    for operator in graph.operators:
        call, used = operator.call, {graph.values[value] for value in operator.reads}
        is_large = sum(graph.sizes_bytes[value] for value in operator.reads + operator.makes) > most_bytes
        if operator.target == RELEASE:
            own, is_large = used, True
        elif is_large and isinstance(call, UpdateCall) and call.members[0].parameter.layout.shape:
            largest_bytes = call.members[0].parameter.layout.span_bytes
            own = {at for at in used if graph.storages[at].size_bytes >= largest_bytes and splits(call, rows_of(call))}
        elif operator.target == LOOKUP and (table := next(views(call))).layout.is_contiguous:
            own = {graph.values[table.value]}
        else:
            own = set()
        wanted |= own if is_large else set()
        barred |= used - own
    return wanted.intersection(graph.held_storages) - barred


def homed(graph: Graph, costs: Costs, homes: Homes) -> tuple[Graph, Costs]:
    """An operator that streams gets room for its pieces, and waits for their transfers."""
    if graph.homes == homes:
        return graph, costs
    operators, own_costs, streamed = list(graph.operators), list(costs.operators), set(homes.streamed)
    own_bytes = min((cost.workspace_bytes for cost in own_costs), default=0)  # the device's, which each one has
    for index, operator in enumerate(graph.operators if streamed else ()):
        size_bytes = sum(graph.sizes_bytes[value] for value in operator.reads if graph.values[value] in streamed)
        if not size_bytes or operator.target == RELEASE:
            continue
        cost, transfers = own_costs[index], costs.transfers
        if isinstance(call := operator.call, UpdateCall):
            share = min(1.0, rows_of(call) / call.members[0].parameter.layout.shape[0])
            room_bytes = own_bytes + (cost.workspace_bytes - own_bytes) * (1 if call.rows else share)
            room_bytes += 2 * share * size_bytes
            time_s = cost.time_s + transfers.fetch_s(size_bytes) + transfers.spill_s(size_bytes)
            operators[index] = replace(operator, call=replace(call, rows=rows_of(call)))
            cost = replace(cost, time_s=time_s, requests=())
        else:
            rows_bytes = sum(graph.sizes_bytes[value] for value in operator.makes)
            room_bytes = cost.workspace_bytes + size_bytes / PIECES + 2 * rows_bytes
        own_costs[index] = replace(cost, workspace_bytes=math.ceil(room_bytes))
    return replace(graph, operators=tuple(operators), homes=homes), replace(costs, operators=tuple(own_costs))
