"""`lowtide compare`: runs eager, the peers and lowtide, and measures them."""

import argparse
import json
import sys
from typing import Any

from lowtide.analysis.compare import CompareSettings, Method, as_json, choose_methods, compare_case
from lowtide.analysis.compare.records import KINDS
from lowtide.cli.arguments import add_inexact_flag, count, seconds
from lowtide.cli.sources import MODEL_HELP, add_model_flags, model_settings
from lowtide.zoo.spec import choose


def register(commands: Any) -> None:
    parser = commands.add_parser("compare", help="measure eager, checkpointing, torch.compile and lowtide")
    parser.add_argument("source", metavar="SOURCE", help=MODEL_HELP)
    parser.add_argument("--methods", default=KINDS, metavar="A,B", help=f"default: {','.join(KINDS)}")
    parser.add_argument(
        "--steps",
        type=count,
        default=CompareSettings.steps,
        metavar="N",
        help="steady steps to time (default: %(default)s)",
    )
    parser.add_argument("--threads", type=count, metavar="N", help="default: PyTorch's own")
    parser.add_argument(
        "--method-timeout",
        type=seconds,
        default=CompareSettings.method_timeout_s,
        metavar="S",
        help="end a method that takes longer (default: %(default)s)",
    )
    parser.add_argument("--snapshots", metavar="FOLDER", help="write a memory snapshot of each method")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")

    group = parser.add_argument_group("for lowtide")
    group.add_argument(
        "--budget",
        action="append",
        help="bytes (6GiB), a share of eager's peak (50%%), min, none, or checkpoint or chunked for its peak; "
        "repeat it for more rows",
    )
    group.add_argument("--spill", action="store_true", help="allow spills, and state that stays away between steps")
    add_inexact_flag(group)
    group.add_argument("--timeout", type=seconds, default=30.0, metavar="S", help="for the solvers (default: 30)")

    group = parser.add_argument_group("for torch.compile")
    group.add_argument("--backend", default="inductor", help="default: inductor")
    group.add_argument("--dynamic", action=argparse.BooleanOptionalAction, default=False, help="shapes; off by default")
    group.add_argument(
        "--activation-memory-budget",
        type=float,
        action="append",
        metavar="SHARE",
        help="0 to 1; repeat it for more rows",
    )
    add_model_flags(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    compiling = options.backend, options.dynamic, options.activation_memory_budget
    methods = choose_methods(
        options.methods, options.budget, options.spill, options.timeout, *compiling, not options.inexact
    )
    settings = CompareSettings(options.steps, options.threads, options.method_timeout, options.snapshots)
    spec, case = choose(options.source, **model_settings(options))
    comparison = compare_case(spec, case, methods, settings, _announce if sys.stderr.isatty() else None)
    print(json.dumps(as_json(comparison)) if options.json else comparison)


def _announce(method: Method) -> None:
    print(f"running {method.label}", file=sys.stderr, flush=True)
