"""Makes each run of pointwise operators and row reductions one operator, which rounds differently.

`find_fusions` chooses the runs, and `fused` replaces them. A `Fusion` names operators and no sizes, so it can serve
other batches too. The values inside a run are gone afterwards, so values get new numbers; storages keep theirs.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import lowtide.fusion.kernel  # noqa: F401  (it registers the kernel)
from lowtide.core.costs import ROOFLINES
from lowtide.core.graph import Fusion, Graph, Operator, Role, Tiling
from lowtide.core.simulate import eager_peak_bytes
from lowtide.fusion.forms import run_of
from lowtide.fusion.members import can_fuse
from lowtide.ir.calls import FUSED, views, with_views
from lowtide.rewrite.editor import kernel_like
from lowtide.rewrite.fusion.groups import Grouper
from lowtide.rewrite.fusion.order import predecessors, sorted_heads
from lowtide.rewrite.tiles import tile_costs

_WORTH_COMPILING_S = 3e-5
"""What a run must save by the roofline."""


class Parts(NamedTuple):
    members: list[Operator]
    """Those that it repeats come first."""
    needed: set[int]
    """Their values that other operators read, or that outlast the step."""


def find_fusions(graph: Graph, most_bytes: float = math.inf, unfused: Collection[str] = ()) -> tuple[Fusion, ...]:
    """Runs that need about `most_bytes` at most, and that leave out the operators named in `unfused`."""
    fusions = tuple(Grouper(graph, most_bytes, unfused).fusions())
    roofline, by_name = ROOFLINES[graph.device.partition(":")[0]], {op.name: op for op in graph.operators}

    def is_worthwhile(fusion: Fusion, run: Operator | None) -> bool:
        """What it repeats spares the forward a write, of about the size that it would have read."""
        apart_s = sum(roofline.time_s(by_name[name]) for name in (*fusion.operators, *fusion.repeated[-1:]))
        return run is not None and apart_s - roofline.time_s(run) >= _WORTH_COMPILING_S

    while True:  # a run that is dropped may need more results of the others
        pairs = zip(fusions, _runs(graph, fusions), strict=True)
        if (kept := tuple(fusion for fusion, run in pairs if is_worthwhile(fusion, run))) == fusions:
            return fusions
        fusions = kept


def parts_of(graph: Graph, fusions: Sequence[Fusion]) -> list[Parts]:
    by_name, fused_names = {op.name: op for op in graph.operators}, {n for each in fusions for n in each.operators}
    runs = [[by_name[name] for name in (*fusion.repeated, *fusion.operators)] for fusion in fusions]
    read = {value for op in graph.operators if op.name not in fused_names for value in op.reads}.union(graph.outputs)
    for members in runs:
        read |= {value for op in members for value in op.reads} - {value for op in members for value in op.results}
    return [
        Parts(members, read.intersection(value for op in members[len(fusion.repeated) :] for value in op.results))
        for fusion, members in zip(fusions, runs, strict=True)
    ]


def name_of(fusion: Fusion) -> str:
    """After the member that the step issues last, since the run must wait for that one."""
    return max(fusion.operators, key=lambda name: int(name.partition("/")[0].rpartition(".")[2])) + "/fused"


def _runs(graph: Graph, fusions: Sequence[Fusion]) -> Iterator[Operator | None]:
    weights = {value for value in graph.initial if graph.storages[graph.values[value]].role is Role.PARAMETER}
    shapes = (
        view.layout.shape for op in graph.operators if op.flops for view in views(op.call) if view.value in weights
    )
    casts = (v.layout.shape for op in graph.operators if weights.issuperset(op.reads or [-1]) for v in views(op.call))
    widths = tuple(sorted({size for shape in (*shapes, *casts) for size in shape}))
    for fusion, (members, needed) in zip(fusions, parts_of(graph, fusions), strict=True):
        run = run_of(members, needed, widths)
        if run is None or not needed <= {*(view.value for view in views(run.call.results)), *dict(run.writes).values()}:
            yield None
            continue
        operator = kernel_like(members[-1], "", FUSED, run.call, *run.writes)
        yield replace(operator, name=name_of(fusion), module=members[len(fusion.repeated)].module)


def fused(graph: Graph, fusions: Sequence[Fusion]) -> Graph | None:
    """None if these runs are not possible in this graph."""
    if not fusions:
        return graph
    old, places = graph.operators, {operator.name: at for at, operator in enumerate(graph.operators)}
    names = {name for fusion in fusions for name in (*fusion.operators, *fusion.repeated)}
    if not all(name in places and can_fuse(old[places[name]]) for name in names):
        return None
    heads, operators, earlier = list(range(len(old))), list(old), predecessors(graph)
    destroyers = {value: at for at, operator in enumerate(old) for value, _ in operator.writes}
    for fusion, run in zip(fusions, _runs(graph, fusions), strict=True):
        if run is None:
            return None
        own = [places[name] for name in fusion.operators]
        operators[own[-1]] = replace(run, after=tuple(each for at in own for each in old[at].after))
        for at in own:
            heads[at] = own[-1]
        earlier[own[-1]].update(graph.producers[value] for value in run.reads if value in graph.producers)
        for value in destroyers.keys() & run.reads:
            earlier[destroyers[value]].add(own[-1])
    if (order := sorted_heads(earlier, heads)) is None:
        return None
    index = {head: at for at, head in enumerate(order)}
    listed = [
        replace(
            operators[head], after=tuple(sorted({index[heads[at]] for at in operators[head].after} - {index[head]}))
        )
        for head in order
    ]
    tiling = graph.tiling or Tiling(eager_peak_bytes=eager_peak_bytes(graph, tile_costs(graph)))
    return _renumbered(graph, listed, replace(tiling, exact=False, fusions=tuple(fusions)))


def _renumbered(graph: Graph, operators: Sequence[Operator], tiling: Tiling) -> Graph:
    left = sorted({*graph.initial, *(value for operator in operators for value in operator.results)})
    new = {value: at for at, value in enumerate(left)}

    def converted(op: Operator) -> Operator:
        return replace(
            op,
            reads=tuple(map(new.__getitem__, op.reads)),
            makes=tuple(map(new.__getitem__, op.makes)),
            writes=tuple((new[before], new[after]) for before, after in op.writes),
            overwrites=None if op.overwrites is None else new[op.overwrites],
            call=op.call and with_views(op.call, lambda view: view._replace(value=new[view.value])),
        )

    return replace(
        graph,
        storages=tuple(replace(storage, eager_until=None) for storage in graph.storages),
        values=tuple(graph.values[value] for value in left),
        operators=tuple(map(converted, operators)),
        outputs=tuple(map(new.__getitem__, graph.outputs)),
        tiling=tiling,
    )
