"""Puts an outcome that does not fit into words: why not, and what would."""

import linecache
from collections.abc import Callable

from lowtide.core.budget import format_bytes
from lowtide.core.errors import BudgetError
from lowtide.core.graph import Graph, Operator, Role
from lowtide.ir.calls import UPDATE, views
from lowtide.planning.homes import floor_with_homes
from lowtide.planning.request import Outcome, PlanRequest
from lowtide.solve.homes import choices_in
from lowtide.solve.remat.floor import peak_floor

LineOf = Callable[[Operator], tuple[str, int] | None]
_ROOM_FOR_SPILLS, _WITHIN_REACH = 1.25, 1.5
"""Spills are suggested if the budget leaves this many times what the largest operator needs. A longer search is, if
the lowest plan takes at most this many times what the budget leaves."""


def refusal(
    whole: Graph, outcome: Outcome, request: PlanRequest, inexact: str, line_of: LineOf = lambda _: None
) -> BudgetError:
    """`whole` is the graph that was asked for. `inexact` is how the caller's user gives up eager's bits."""
    graph, budget_bytes, spill = outcome.graph, outcome.budget_bytes or 0, request.levers.spill
    floor, room_bytes = peak_floor(graph, outcome.costs, spill), budget_bytes - graph.resident_bytes * (not spill)
    is_proven = budget_bytes < floor.size_bytes
    ways = [f"ask for {outcome.minimum_bytes} bytes or more"]
    is_update = is_proven and floor.operator is not None and floor.operator.target == UPDATE
    if graph.alignment_bytes is not None and graph.resident_bytes < budget_bytes and not is_update:
        ways.append("use a smaller batch")
    if graph.homes.storages and floor.state_bytes > budget_bytes / 2:
        ways.append("give each weight a storage of its own: one that is shared, also with NumPy, cannot go home")
    if not spill and spills_would_fit(outcome, _ROOM_FOR_SPILLS):
        ways.append("allow spills")
    is_near = outcome.minimum_bytes - budget_bytes <= (_WITHIN_REACH - 1) * room_bytes
    if not is_proven and outcome.plan.cut_short and (is_near or outcome.was_stopped):
        ways.append("try again on a less busy machine" if outcome.was_stopped else "raise the timeout")
    if request.exact and request.tiles and all(operator.call for operator in whole.operators):
        from lowtide.planning.tiling import inexact_would_fit

        ways += [inexact] * inexact_would_fit(whole, graph, budget_bytes, spill)
    size = format_bytes(budget_bytes)
    verdict = f"no plan was found that fits in {size}. None can go below {format_bytes(floor.size_bytes)}, as"
    return BudgetError(
        f"{f'no plan can fit in {size}:' if is_proven else verdict} {obstacle(outcome, spill, line_of)}. The lowest "
        f"peak found is {format_bytes(outcome.minimum_bytes)}; {', or '.join(ways)}",
        outcome.minimum_bytes,
    )


def spills_would_fit(refused: Outcome, room: float) -> bool:
    """If the largest operator needs this many times its own bytes."""
    graph, costs = refused.graph, refused.costs
    floor = min(
        peak_floor(graph, costs, True), floor_with_homes(graph, costs, choices_in(graph)), key=lambda x: x.size_bytes
    )
    return floor.state_bytes + room * (floor.size_bytes - floor.state_bytes) <= (refused.budget_bytes or 0)


def obstacle(outcome: Outcome, spill: bool, line_of: LineOf) -> str:
    """What no plan can go below. For an operator, also what its largest tensor is and where that comes from."""
    graph = outcome.graph
    floor = peak_floor(graph, outcome.costs, spill)
    if not (used := list(views(floor.operator.call)) if floor.operator else []):
        return floor.reason
    view = max(used, key=lambda each: (each.value in graph.producers, graph.sizes_bytes[each.value]))
    storage = graph.storages[graph.values[view.value]]
    maker = graph.operators[graph.producers[view.value]] if view.value in graph.producers else None
    role = "tensor of the backward" if storage.role is Role.GRADIENT else storage.role.replace("_", " ")
    is_tile = maker is not None and "/tile" in str(maker.name)
    what = f"{'one tile of ' * is_tile}a {view.layout.dtype} {role}{',' * is_tile} of shape {list(view.layout.shape)}"
    text = f"{floor.reason}. Its largest tensor is {what}"
    if storage.size_bytes > 1.1 * view.layout.span_bytes:
        is_bucket = storage.role is Role.GRADIENT and any(each.communicates for each in graph.operators)
        bucket = ", such as a bucket of DDP's, which bucket_cap_mb sets" * (is_bucket and not graph.has_gathers)
        text += f", in a storage of {format_bytes(storage.size_bytes)}{bucket}"
    if line := maker and line_of(maker):
        source = linecache.getline(*line).strip()
        return f"{text}, from {line[0]}:{line[1]}{f' (`{source}`)' * bool(source)}"
    return f"{text}, from {storage.name}" if storage.name else text
