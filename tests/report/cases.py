"""A case whose figures follow from arithmetic: a chain of layers, with activations of 1 KiB and weights of 256 B."""

from dataclasses import replace

from lowtide.core.costs import Cost, Transfers
from lowtide.core.graph import Cut, Tiling
from lowtide.core.plan import Action, Instruction, Solve
from lowtide.core.simulate import eager_plan, with_instructions
from lowtide.report.case import CaseResult, Tradeoff, Verification
from lowtide.report.page import page
from lowtide.report.table import row
from lowtide.report.view import view
from lowtide.solve.address import place
from lowtide.solve.limits import Limits
from lowtide.solve.order import reorder
from tests.graphs import Builder, training_chain


def chain_case(layers=4, weight_bytes=256, **changes):
    graph, costs = training_chain(layers, weight_bytes=weight_bytes)
    ordered = reorder(graph, costs, Limits.after(60))
    placed = place(graph, costs, ordered, Limits.after(60))
    solve = Solve("remat", "search", 2.0, 1.5, "every plan", 0.1)
    tradeoffs = (
        Tradeoff("remat", 0.1, 0.125, False, 6000, 6400, 0.2, 0.5, solve),
        Tradeoff("remat", 1, 0.3, True, 5000, 5000, 0.9, 0.5, solve),
    )
    runs = {"order": Verification("SUCCESS", None, 7200, 7168, 15.0, 16.0)}
    drawn = {point.name: placed for point in tradeoffs}
    case = CaseResult("chain", "train", 1, {}, graph, costs, ordered, placed, tradeoffs, drawn, runs)
    return replace(case, **changes)


def dropping(case, layers, spill=False):
    """A placed plan that recomputes, or spills, the inputs of these layers. It cannot recompute two neighbours."""
    graph, instructions = case.graph, list(case.ordered.instructions)
    for layer in layers:
        (value,) = graph.operators[layer - 1].makes
        runs = [(at, each.index) for at, each in enumerate(instructions) if each.action is Action.RUN]
        forward, backward = (at for at, index in runs if value in graph.operators[index].reads)
        instructions.insert(backward, Instruction(Action.FETCH, value) if spill else Instruction(Action.RUN, layer - 1))
        if spill:
            instructions.insert(forward + 1, Instruction(Action.SPILL, value))
    return place(graph, case.costs, with_instructions(graph, case.costs, case.ordered, instructions), Limits.after(60))


def with_points(case, plans):
    """`plans` are by (lever, target)."""
    points = {}
    for (lever, saving), plan in plans.items():
        reached = 1 - plan.promise_bytes / case.ordered.peak_bytes
        figures = plan.peak_bytes, plan.promise_bytes, plan.overhead, 0.1, None, plan.cut_short
        points[Tradeoff(lever, saving, reached, reached < saving, *figures)] = plan
    return replace(case, tradeoffs=tuple(points), drawn={point.name: plan for point, plan in points.items()})


def swept_case():
    """Twelve layers with a module each. `joint` has the same plan as `remat` at 0.1, and as `spill` at 0.25."""
    case = chain_case(12)
    named = tuple(replace(each, module=f"part{at}") for at, each in enumerate(case.graph.operators))
    case = replace(case, graph=replace(case.graph, operators=named))
    few, spilled = dropping(case, (1, 3)), dropping(case, range(1, 11), spill=True)
    plans = {
        ("remat", 0.1): few,
        ("remat", 0.2): dropping(case, (1, 3, 5, 7)),
        ("remat", 0.5): dropping(case, (1, 3, 5, 7, 9)),
        ("spill", 0.25): spilled,
        ("joint", 0.1): few,
        ("joint", 0.25): spilled,
    }
    return with_points(case, plans)


def releasing_case():
    """Three operators of 1 s. Each call faults 1 KiB back in at the first, and a hole of 128 B at the last: 2.25 s."""
    builder = Builder()
    builder.run(sizes=[1280])
    builder.run(builder.run(sizes=[256]))
    graph, costs = builder.finish(transfers=Transfers(refault_bytes_per_s=512.0))
    instructions = (
        Instruction(Action.RUN, 0, offsets=(0,)),
        Instruction(Action.RUN, 1, offsets=(0,), release_to=256),
        Instruction(Action.RUN, 2, holes=((0, 128),)),
    )
    plan = replace(eager_plan(graph, costs), instructions=instructions, arena_peak_bytes=1280, time_s=5.25)
    return CaseResult("releasing", "train", 1, {}, graph, costs, plan, plan)


def in_tiles(case, plan, slowdown=1):
    """The plan for a graph in tiles whose operators take this much longer, and that graph as `rewritten` holds it."""
    graph = replace(case.graph, tiling=Tiling((Cut(("op0", "op1"), ((0,), (0,)), 2),)), alignment_bytes=32)
    costs = replace(case.costs, operators=tuple(Cost(slowdown * each.time_s) for each in case.costs.operators))
    times = {"time_s": slowdown * plan.time_s, "eager_time_s": costs.total_s}
    return replace(plan, graph_digest=graph.digest, **times), {graph.digest: (graph, costs)}


def page_of(*cases, **cells):
    return page([row(case) | cells for case in cases], [view(case) for case in cases], [0.1, 0.5, 1])
