"""`lowtide plan`: plans a model or a stored graph."""

import argparse
import json
import os
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from lowtide.cli.arguments import add_inexact_flag, count, seconds
from lowtide.cli.sources import SOURCE_HELP, Source, add_model_flags, load_source
from lowtide.core.budget import parse_budget
from lowtide.core.costs import Costs, estimate
from lowtide.core.describe import as_json, describe
from lowtide.core.errors import BudgetError, InputError
from lowtide.core.graph import Graph
from lowtide.formats.files import read_costs, write_costs, write_graph, write_plan, write_text
from lowtide.report.draw import check_drawable, write_drawing

_CURVES_SHARE = 0.5
"""Asking for a report never takes time from the plan. Its curves get this share of the timeout more."""


def register(commands: Any) -> None:
    parser = commands.add_parser("plan", help="plan a model's step, or a stored graph")
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("--budget", help="bytes (6e9, 6GiB), a share of eager's peak (50%%), or min")
    parser.add_argument("--spill", action="store_true", help="allow spills, and state that stays away between steps")
    add_inexact_flag(parser)
    parser.add_argument("--timeout", type=seconds, default=30.0, metavar="S", help="for the solvers (default: 30)")
    parser.add_argument("--solver", help="also run the ILPs, with glpk, highs or another solver that Pyomo finds")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the plan")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
    parser.add_argument("--save-graph", type=Path, metavar="FILE", help="write the graph")
    parser.add_argument("--save-profile", type=Path, metavar="FILE", help="write the costs")
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="write a page about the step and its plans")
    parser.add_argument("--draw", type=Path, metavar="FILE", help="draw the graph: .dot, .gv, .svg, .png or .pdf")
    parser.add_argument("--trace", type=Path, metavar="FILE.json", help="write the plan as a trace for Perfetto")
    costs = parser.add_mutually_exclusive_group()
    costs.add_argument("--costs", choices=("measure", "estimate"), help="default: measure a model, estimate a file")
    costs.add_argument("--profile", type=Path, metavar="FILE", help="use stored costs")
    parser.add_argument("--threads", type=count, metavar="N", help="for measuring (default: PyTorch's own)")
    add_model_flags(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    budget = parse_budget(options.budget)
    _check_outputs(options)
    from lowtide.planning.plan import plan
    from lowtide.planning.refusal import refusal
    from lowtide.planning.request import PlanRequest, Target
    from lowtide.solve.ilp.backend import require_solver
    from lowtide.solve.limits import Limits
    from lowtide.solve.remat import Levers

    if options.solver:
        require_solver(options.solver)
    if options.device and options.costs != "estimate" and not options.profile:
        from lowtide.device.find import require_device

        require_device(options.device)
    source = load_source(options)
    whole, costs_of = source.graph, _Costs(source, options)
    if options.save_graph:
        write_graph(options.save_graph, whole)
    if options.save_profile:
        write_costs(options.save_profile, costs_of.whole)
    if options.draw:
        write_drawing(options.draw, whole)
    limits, levers = Limits.after(options.timeout, options.solver), Levers(True, options.spill, options.spill)
    request = PlanRequest(budget, limits, levers, not options.inexact, tiles=bool(find_spec("torch")))
    outcome = plan(whole, Target.named(costs_of.device, costs_of.measures), request, costs_of)
    if options.report:
        from lowtide.analysis.page import single_page

        settings = _settings(source, options)
        settings["budget"] = options.budget if outcome.fits else f"{options.budget}, which no plan fits"
        page = single_page(whole, costs_of.whole, outcome, settings, limits.anew(_CURVES_SHARE), request.exact)
        write_text(options.report, page)
    if not outcome.fits:
        error = refusal(whole, outcome, request, "pass --inexact")
        shown = f". {options.report} shows the lowest plan found" * bool(options.report)
        raise BudgetError(f"{error}{shown}", error.minimum_bytes)
    graph, costs, found = outcome.graph, outcome.costs, outcome.plan
    if options.output:
        write_plan(options.output, graph, costs, found, source.case)
    if options.trace:
        from lowtide.report.trace import write_trace

        write_trace(options.trace, graph, costs, found)
    summary = describe(graph, costs, found, outcome.budget_bytes)
    print(json.dumps(as_json(summary)) if options.json else summary)


def _check_outputs(options: argparse.Namespace) -> None:
    inputs = (Path(options.source), Path(options.source, "config.json"), options.profile)
    taken = [path.resolve() for path in inputs if path and os.path.isfile(path)]  # noqa: PTH113 (it never raises)
    outputs = (options.output, options.save_graph, options.save_profile, options.report, options.draw, options.trace)
    for path in filter(None, outputs):
        try:
            target = path.resolve()
            if target.is_dir() or any(target.is_relative_to(other) or other.is_relative_to(target) for other in taken):
                raise InputError(f"{path} is a folder, an input or another output; name a file of its own")
            _require_writable(path)
        except (OSError, RuntimeError) as error:  # the second: a loop of links
            raise InputError(f"cannot write {path}: {getattr(error, 'strerror', error)}; name another file") from None
        taken.append(target)
    if options.draw:
        check_drawable(options.draw)


def _require_writable(path: Path) -> None:
    """A file is replaced, not written into, so it is the nearest folder that must take a new file."""
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"cannot write {path}: it is read-only; name another file")
    if path.is_file() or not path.exists():
        TemporaryFile(dir=next(folder for folder in path.resolve().parents if folder.exists())).close()


def _settings(source: Source, options: argparse.Namespace) -> dict[str, Any]:
    """What the page says was planned."""
    changed = ", ".join(f"{key}={value}" for key, value in options.options or ())
    model = options.source if source.case else source.graph.name or Path(options.source).name
    solver = {"solver.name": options.solver, "solver.method": "search", "solver.timeout": options.timeout}
    return (source.case or {}) | solver | {"model": model, "options": changed, "budget": options.budget}


class _Costs:
    """Of the graph, and of that graph in tiles."""

    def __init__(self, source: Source, options: argparse.Namespace) -> None:
        if source.costs is not None and options.costs and not options.profile:
            raise InputError("--costs does not apply to a node-link graph, which has costs of its own")
        self._graph, self._options, self._known = source.graph, options, dict[str, Any]()
        self._given = read_costs(options.profile, source.graph) if options.profile else source.costs
        self.device = source.case["device"] if source.case else source.graph.device.partition(":")[0]
        self.device = self._given.device if self._given else self.device
        self.measures = not self._given and (options.costs or ("measure" if source.case else "estimate")) == "measure"

    @cached_property
    def whole(self) -> Costs:
        return self._given or self._own(self._graph)

    def __call__(self, graph: Graph) -> Costs:
        if graph is self._graph:
            return self.whole
        if self._given or (self.measures and self._options.save_profile):  # so that the stored profile checks this plan
            from lowtide.planning.tiled_costs import costs_from_whole

            return costs_from_whole(self._graph, self.whole, graph)
        return self._own(graph)

    def _own(self, graph: Graph) -> Costs:
        if not self.measures:
            return estimate(graph, self.device)
        from lowtide.measure.profile import ProfileSettings, profile

        options = self._options
        transfers = bool(options.spill or options.save_profile or options.report)
        return profile(graph, ProfileSettings(self.device, options.threads, transfers=transfers), self._known)
