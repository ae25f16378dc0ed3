"""`lowtide check`: replays a plan, and says what is wrong with it."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowtide.cli.sources import SOURCE_HELP, add_model_flags, load_source, model_settings
from lowtide.core.budget import format_bytes, parse_budget
from lowtide.core.check import check
from lowtide.core.costs import Costs, estimate
from lowtide.core.errors import PlanError, for_another_graph
from lowtide.core.graph import Graph
from lowtide.formats.files import read_costs, read_document, read_rewrites

if TYPE_CHECKING:
    from lowtide.planning.request import Outcome


def register(commands: Any) -> None:
    parser = commands.add_parser("check", help="replay a plan, and say what is wrong with it")
    parser.add_argument("source", metavar="GRAPH", help=f"{SOURCE_HELP}; a model takes its settings from the plan")
    parser.add_argument("plan", metavar="PLAN", type=Path)
    parser.add_argument("--budget", help="also hold the plan to this budget")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="also hold its workspaces to these costs")
    add_model_flags(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    budget = parse_budget(options.budget)
    settings = read_document(options.plan, "plan").get("source")
    settings = settings if isinstance(settings, dict) else {}
    graph = load_source(options, settings).graph
    costs = read_costs(options.profile, graph) if options.profile else estimate(graph)
    try:
        outcome = _read(options.plan, graph, costs)
    except PlanError:
        for name, given in model_settings(options).items():
            if settings.get(name, given) != given:
                flag = f"--{name.replace('_', '-')}"
                raise PlanError(
                    f"{options.plan} was made with another {flag}. Leave it out to take the plan's"
                ) from None
        raise
    plan = outcome.plan
    check(outcome.graph, plan, outcome.costs if options.profile else None, budget.resolve(plan.eager_peak_bytes))
    size = format_bytes(plan.promise_bytes)
    count = len(plan.instructions)
    print(f"{options.plan} is valid: {count:,} instructions, within {size} ({plan.promise_bytes:,} bytes)")


def _read(path: Path, graph: Graph, costs: Costs) -> "Outcome":
    if (tiling := read_rewrites(path)[0]) and not graph.tiling:
        from lowtide.planning.tiled_costs import costs_from_whole
        from lowtide.rewrite.recipes import applied

        if (rewritten := applied(graph, tiling, None)) is None:
            raise for_another_graph(path)
        graph, costs = rewritten, costs_from_whole(graph, costs, rewritten)
    from lowtide.planning.plan_files import read_outcome

    return read_outcome(path, graph, costs)
