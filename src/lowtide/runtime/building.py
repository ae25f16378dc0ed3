"""Makes a program for a segment that no known one serves: from a quick plan, or from its whole graph."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from lowtide.capture import trail
from lowtide.capture.builder import Links, StateSlot
from lowtide.capture.paths import Place
from lowtide.capture.residence import Resident, is_at_home
from lowtide.capture.segment import Segment
from lowtide.core.graph import Graph, Role, Tiling
from lowtide.device.arena import trim_heap
from lowtide.device.find import require_device
from lowtide.distributed.agreement import Agreement
from lowtide.ir import switches
from lowtide.planning.flat import flattened
from lowtide.planning.graphs import whole_graph
from lowtide.planning.planner import CallPart, Planner
from lowtide.planning.profiler import LiveCall
from lowtide.planning.quick.result import QuickPlan
from lowtide.planning.request import Outcome
from lowtide.planning.residents import choices_for, move_home, residents_of
from lowtide.rewrite.recipes import before_fusion
from lowtide.runtime.fusion import FusionGuard
from lowtide.runtime.launches import Launches
from lowtide.runtime.program import UNLIMITED, Origin, Program
from lowtide.runtime.state import spilled
from lowtide.runtime.summaries import without_calls
from lowtide.runtime.tiles import TileGuard

_WORTH_COLLECTING_BYTES = 64 * 2**20
_OPERATOR_BYTES = 1500
"""About what a program keeps for each operator of a whole graph."""
_ALONE = Agreement()


def quick_program(segment: Segment, launches: Launches, name: str, quick: QuickPlan, saving_s: float = 0.0) -> Program:
    sizes_bytes, places = segment.sizes_bytes(), segment.paths.places
    room_bytes = np.full(len(sizes_bytes), UNLIMITED)
    room_bytes[quick.counted] = sizes_bytes[quick.counted]
    outcome = partial(_spelt_out, quick, name, places, segment.trail.rows[1:, trail.PLACE].copy())
    arrays = (
        *quick.graph.structure,
        *vars(quick.graph).values(),
        *quick.plan.schedule,
        *quick.plan,
        *vars(quick).values(),
    )
    origin = Origin(
        quick.figures,
        outcome,
        sum(each.nbytes for each in arrays if isinstance(each, np.ndarray)),
        room_bytes,
        quick=quick,
    )
    if quick.tiled:
        origin = replace(
            origin, tiles=TileGuard(*((each.cut.whole, each.cut.tiled, each.links) for each in quick.tiled))
        )
    program = Program(segment, quick.graph, quick.plan, origin, launches.template_of_piece)
    program.saving_s = saving_s
    return program


def _spelt_out(quick: QuickPlan, name: str, places: list[Place], numbers: np.ndarray) -> Outcome:
    return quick.spelt_out(name, [Place(), *map(places.__getitem__, numbers.tolist())])


def searched_program(
    segment: Segment, name: str, part: CallPart, planner: Planner, ranks: Agreement, launches: Launches, difference: str
) -> Program:
    graph, links = whole_graph(segment, name, planner.options.trains)
    with switches.switched(segment.switches):
        call = live_call(segment, graph, links, ranks if segment.communicates else _ALONE)
        outcome = planner.plan(graph, part, call, difference)
    program = program_of(segment, graph, outcome, links, launches)
    if outcome.measured and program.promise_bytes > _WORTH_COLLECTING_BYTES:
        gc.collect()
    trim_heap()  # what planning has freed must not stay resident beside the arena
    return program


def program_of(segment: Segment, graph: Graph, planned: Outcome, links: Links, launches: Launches) -> Program:
    """`graph` has the sizes of the present call."""
    sizes_bytes, tiling = segment.sizes_bytes(), planned.graph.tiling or Tiling()
    room_bytes = np.full(len(sizes_bytes), UNLIMITED)
    residents = residents_of(segment, graph, links) if planned.graph.homes.storages else {}
    move_home(segment, planned.graph, planned.plan, residents)
    for at in links.numbers.keys() & planned.graph.values:  # the others are in tiles
        planned_bytes, own_bytes = planned.graph.storages[at].size_bytes, graph.storages[at].size_bytes
        room_bytes[links.numbers[at]] = int(sizes_bytes[links.numbers[at]]) * max(1, planned_bytes) // max(1, own_bytes)
    origin = Origin(
        replace(planned.plan, instructions=()),
        _constant(without_calls(planned)),
        _OPERATOR_BYTES * len(planned.graph.operators),
        room_bytes,
        Links(numbers=links.numbers, owners=links.owners),
        TileGuard((graph, planned.graph, links)) if tiling.cuts or tiling.narrowings else None,
        FusionGuard(before_fusion(graph, tiling), tiling.fusions, links, segment) if tiling.fusions else None,
        residents={at: residents[at] for at in planned.graph.homes.storages},
        streamed=planned.graph.homes.streamed,
    )
    return Program(segment, *flattened(planned, links), origin, launches.template)


def _constant(outcome: Outcome) -> Callable[[], Outcome]:
    return lambda: outcome


def live_call(segment: Segment, graph: Graph, links: Links, ranks: Agreement = _ALONE) -> LiveCall:
    outside = segment.collect_outside()
    weights = {at: outside[links.numbers[at]] for at in links.bases if graph.storages[at].role is Role.PARAMETER}
    weights = {
        at: each for at, each in weights.items() if not is_at_home(segment.tracker, segment.tracker.in_owner(each))
    }
    movable = (at for at in links.owners if graph.storages[at].spillable and not _is_at_home(segment, links.owners[at]))
    sizes_bytes = {at: graph.storages[at].size_bytes for at in movable}
    state_spilled = partial(spilled, segment, links, sizes_bytes, require_device(graph.device))
    homes = cache(
        lambda: choices_for(graph, {} if segment.declared.has_shards else residents_of(segment, graph, links))
    )
    return LiveCall(weights, state_spilled, ranks, lambda op: segment.nodes([links.position(op)])[0].place.line, homes)


def _is_at_home(segment: Segment, owner: int | StateSlot) -> bool:
    if isinstance(owner, StateSlot):
        return Resident(owner.parameter, Role.OPTIMIZER_STATE).lives_at_home
    return is_at_home(segment.tracker, segment.declared.tensors[owner])
