"""`lowtide profile`: where the time and memory of each model's step go."""

import argparse
import json
from pathlib import Path
from typing import Any

from lowtide.cli.arguments import count
from lowtide.cli.sources import MODEL_HELP, add_model_flags, model_settings, output_aside

_FILTERS = {
    "include": "count only operators whose type or module path matches; may be repeated",
    "exclude": "leave out operators whose type or module path matches",
    "include_models": "only models whose name matches; with no SOURCE, among all known models",
    "exclude_models": "leave out models whose name matches",
}
_OPTIONS = (*_FILTERS, "costs", "warm_up", "repeats", "threads", "python", "budget", "output")


def register(commands: Any) -> None:
    parser = commands.add_parser("profile", help="show where a step's time and memory go")
    parser.add_argument("sources", metavar="SOURCE", nargs="*", help=MODEL_HELP)
    parser.add_argument("-o", "--output", type=Path, metavar="FOLDER", help="write the whole tables as CSV and JSON")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of tables")
    for name, meaning in _FILTERS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", action="append", metavar="REGEX", help=meaning)
    parser.add_argument("--costs", choices=("measure", "estimate"), help="default: measure")
    parser.add_argument("--warm-up", type=count, metavar="N", help="runs before timing (default: 1)")
    parser.add_argument("--repeats", type=count, metavar="N", help="timed runs (default: 3)")
    parser.add_argument("--threads", type=count, metavar="N", help="default: PyTorch's own")
    parser.add_argument(
        "--python",
        choices=("eager", "planned"),
        nargs="?",
        const="eager",
        help="also run that step, for a call tree of the interpreter's own time; -o adds a .prof file",
    )
    parser.add_argument("--budget", help="of the planned step: bytes (6GiB), a share of eager's peak (50%%), or min")
    add_model_flags(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from lowtide.analysis.profile import profile

    given = {name: getattr(options, name) for name in _OPTIONS if getattr(options, name) is not None}
    with output_aside():
        found = profile(*options.sources, **given, **model_settings(options))
    files = f"The whole tables are in {options.output}" if options.output else "-o FOLDER writes the whole tables"
    print(json.dumps(vars(found)) if options.json else f"{found}\n\n{files}")
