"""The entry point: parses arguments, and turns lowtide's errors into one message and an exit code."""

import argparse
import os
import sys
from collections.abc import Sequence

from lowtide import __version__
from lowtide.core.errors import LowtideError
from lowtide.core.support import require_posix


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        require_posix()
    except LowtideError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    from lowtide.cli import check, compare, fit, pack, plan, profile

    parser = argparse.ArgumentParser(prog="lowtide", description="Fit a PyTorch step in less memory.")
    parser.add_argument("--version", action="version", version=f"lowtide {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in (plan, fit, profile, compare, check, pack):
        command.register(commands)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
        sys.stdout.flush()
    except LowtideError as error:
        print(f"lowtide {options.command}: {error}", file=sys.stderr)
        return error.exit_code
    except MemoryError:
        print(f"lowtide {options.command}: out of memory. Allow it more, or give it a smaller input", file=sys.stderr)
        return LowtideError.exit_code
    except BrokenPipeError:  # as under `| head`; Python would try to flush again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return 0
