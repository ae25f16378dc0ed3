"""`lowtide fit`: the largest batch within a budget, for eager and for each lever."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from lowtide.cli.arguments import add_inexact_flag, count, seconds
from lowtide.cli.sources import MODEL_HELP, add_model_flags, model_settings, output_aside
from lowtide.core.budget import format_bytes
from lowtide.core.errors import BudgetError

_OPTIONS = ("costs", "max_slowdown", "timeout", "threads", "grow")


def register(commands: Any) -> None:
    parser = commands.add_parser("fit", help="find the largest batch within a budget")
    parser.add_argument("source", metavar="SOURCE", help=MODEL_HELP)
    parser.add_argument("--budget", required=True, help="bytes, such as 24GiB or 6e9")
    parser.add_argument("--max-slowdown", type=float, metavar="X", help="a step's time over eager's (default: 2)")
    parser.add_argument("--timeout", type=seconds, metavar="S", help="for the solvers, in all (default: 30)")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
    parser.add_argument("--costs", choices=("measure", "estimate"), help="default: measure; estimate runs no kernel")
    parser.add_argument("--threads", type=count, metavar="N", help="for measuring (default: PyTorch's own)")
    parser.add_argument("--grow", choices=("batch-size", "seq-len"), help="what to make largest (default: batch-size)")
    add_inexact_flag(parser)
    add_model_flags(parser, batch_help="with --grow seq-len (default: 1)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from lowtide.analysis.fit import fit

    given = {name: getattr(options, name) for name in _OPTIONS if getattr(options, name) is not None}
    with output_aside():
        found = fit(options.source, options.budget, exact=not options.inexact, **given, **model_settings(options))
    print(json.dumps(asdict(found)) if options.json else found)
    if found.spill.batch_size is None:
        least_bytes = found.spill.peak_bytes
        what, smaller = (
            ("sequence", "smaller --batch-size") if "batch_size" in found.case else ("batch", "shorter --seq-len")
        )
        raise BudgetError(
            f"no {what} fits in {format_bytes(found.budget_bytes)}. The lowest peak found is "
            f"{format_bytes(least_bytes)}; ask for {least_bytes} bytes or more, or try a narrower --dtype, an "
            f"--optimizer with less state, a {smaller} or a higher --max-slowdown",
            least_bytes,
        )
