"""`lowtide pack`: offsets for the buffers in a CSV file."""

import argparse
from pathlib import Path
from typing import Any

from lowtide.cli.arguments import seconds


def register(commands: Any) -> None:
    summary = "assign offsets to the buffers in a CSV file (MiniMalloc's format)"
    parser = commands.add_parser("pack", help=summary, description=summary)
    parser.add_argument("input", type=Path, metavar="IN.csv", help="columns id, lower, upper, size")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.csv", help="the same, with offsets")
    parser.add_argument("--capacity", metavar="N", help="stop at a layout within this size, such as 1048576 or 1MiB")
    parser.add_argument("--timeout", type=seconds, default=30.0, metavar="S", help="the most seconds (default: 30)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    import csv

    from lowtide.core.budget import parse_bytes
    from lowtide.core.files import write_text
    from lowtide.solve.limits import Limits
    from lowtide.solve.pack import make_problem, pack

    rows = list(csv.DictReader(options.input.read_text().splitlines()))
    problem = make_problem(*([int(row[name]) for row in rows] for name in ("lower", "upper", "size")))
    capacity = options.capacity and parse_bytes(options.capacity, "capacity")
    layout = pack(problem, Limits.after(options.timeout), capacity=capacity)
    lines = [",".join([*row.values(), str(offset)]) for row, offset in zip(rows, layout.offsets, strict=True)]
    write_text(options.output, "\n".join([",".join([*rows[0], "offset"]), *lines, ""]))
