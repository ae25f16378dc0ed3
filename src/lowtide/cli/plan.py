"""`lowtide plan`: plans a model or a stored graph."""

import argparse
import json
from pathlib import Path
from typing import Any

from lowtide.cli.arguments import count, seconds
from lowtide.cli.sources import SOURCE_HELP, Source, add_model_flags, load_source, progress
from lowtide.core.budget import parse_budget
from lowtide.core.costs import Costs, estimate
from lowtide.core.describe import as_json, describe
from lowtide.core.errors import InputError
from lowtide.core.files import read_costs, write_costs, write_graph, write_plan


def register(commands: Any) -> None:
    parser = commands.add_parser("plan", help="plan a model's step, or a stored graph")
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("--budget", help="bytes (6e9, 6GiB), a share of eager's peak (50%%), or min")
    parser.add_argument("--spill", action="store_true", help="allow spills as well as recomputation")
    parser.add_argument("--timeout", type=seconds, default=30.0, metavar="S", help="for the solvers (default: 30)")
    parser.add_argument("--solver", help="also run the ILPs, with glpk, highs or another solver that Pyomo finds")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the plan")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
    parser.add_argument("--save-graph", type=Path, metavar="FILE", help="write the graph")
    parser.add_argument("--save-profile", type=Path, metavar="FILE", help="write the costs")
    costs = parser.add_mutually_exclusive_group()
    costs.add_argument("--costs", choices=("measure", "estimate"), help="default: measure a model, estimate a file")
    costs.add_argument("--profile", type=Path, metavar="FILE", help="use stored costs")
    parser.add_argument("--threads", type=count, metavar="N", help="for measuring (default: PyTorch's own)")
    add_model_flags(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    budget = parse_budget(options.budget)
    _refuse_clashes(options)
    from lowtide.solve.ilp.backend import require_solver
    from lowtide.solve.limits import Limits
    from lowtide.solve.planner import make_plan

    if options.solver:
        require_solver(options.solver)
    source = load_source(options)
    graph, costs = source.graph, _costs(source, options)
    if options.save_graph:
        write_graph(options.save_graph, graph)
    if options.save_profile:
        write_costs(options.save_profile, costs)
    plan = make_plan(graph, costs, budget, Limits.after(options.timeout, options.solver), options.spill)
    if options.output:
        write_plan(options.output, graph, costs, plan, source.case)
    summary = describe(graph, costs, plan)
    print(json.dumps(as_json(summary)) if options.json else summary)


def _refuse_clashes(options: argparse.Namespace) -> None:
    taken = {path.resolve() for path in (Path(options.source), options.profile) if path and path.is_file()}
    for path in filter(None, (options.output, options.save_graph, options.save_profile)):
        if path.resolve() in taken or path.is_dir():
            raise InputError(f"{path} is a folder, an input or another output; name a file of its own")
        taken.add(path.resolve())


def _costs(source: Source, options: argparse.Namespace) -> Costs:
    if options.profile:
        return read_costs(options.profile, source.graph)
    if source.costs is not None:
        if options.costs:
            raise InputError("--costs does not apply to a node-link graph, which has costs of its own")
        return source.costs
    if (options.costs or ("measure" if source.case else "estimate")) == "estimate":
        return estimate(source.graph)
    from lowtide.measure.profile import Settings, profile

    settings = Settings(threads=options.threads, transfers=options.spill or bool(options.save_profile))
    return profile(source.graph, settings, progress=progress("measuring operators"))
