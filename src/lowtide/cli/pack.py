"""`lowtide pack`: offsets for the buffers in a CSV file."""

import argparse
import sys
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
    from lowtide.core.budget import parse_bytes
    from lowtide.core.errors import BudgetError
    from lowtide.formats.buffers import read_buffers, write_buffers
    from lowtide.formats.files import naming

    capacity = None if options.capacity is None else parse_bytes(options.capacity, "capacity")
    table = read_buffers(options.input)

    from lowtide.solve.limits import Limits
    from lowtide.solve.pack.table import pack_buffers

    with naming(options.input):
        layout = pack_buffers(table.buffers, Limits.after(options.timeout), capacity)
    if capacity is not None and layout.height > capacity:
        if layout.bound > capacity:
            cause = f"no layout fits in {capacity:,} bytes. That is proven: each needs at least {layout.bound:,}"
            way_out = "raise --capacity"
        else:
            cause = f"the search timed out with no layout in {capacity:,} bytes, though one may exist"
            way_out = "raise --timeout or --capacity"
        raise BudgetError(f"{options.input}: {cause}. The lowest found is {layout.height:,}; {way_out}", layout.height)
    write_buffers(options.output, table, layout.offsets.tolist())
    quality = "optimal"
    if layout.height > layout.bound:
        quality = f"{layout.height / layout.bound - 1:.3%} above the lower bound of {layout.bound:,}"
    print(f"{len(table.buffers):,} buffers in {layout.height:,} bytes ({quality})", file=sys.stderr)
    if table.note_columns:
        print(f"Columns copied and not used: {', '.join(table.note_columns)}", file=sys.stderr)
