"""Turns a SOURCE on the command line into a graph: a model that is captured, or a graph file."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from lowtide.cli.arguments import count
from lowtide.core.costs import Costs
from lowtide.core.errors import InputError
from lowtide.core.graph import Graph
from lowtide.zoo.spec import AUTOCASTS, DEVICES, DTYPES, MODES, OPTIMIZERS, Case, find_spec

SOURCE_HELP = "a model's name, package.module:factory, or a graph file (lowtide's own, or NetworkX node-link)"


@dataclass(frozen=True)
class Source:
    graph: Graph
    costs: Costs | None
    """Only a node-link graph brings its own."""
    case: dict[str, Any] | None


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for a model")
    group.add_argument("--mode", choices=MODES, help="default: train")
    group.add_argument("--batch-size", type=count, metavar="N", help="default: 1")
    group.add_argument("--seq-len", type=count, metavar="N", help="default: the model's own")
    group.add_argument("--optimizer", choices=tuple(OPTIMIZERS), type=str.lower, help="default: sgd")
    group.add_argument("--dtype", choices=DTYPES, help="default: float32")
    group.add_argument("--autocast", choices=AUTOCASTS, nargs="?", const="bfloat16", help="default: off")
    group.add_argument("--device", choices=DEVICES, help="default: cpu")


def load_source(options: argparse.Namespace, defaults: dict[str, Any] | None = None) -> Source:
    names = [each.name for each in fields(Case)]
    given = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    path = Path(options.source)
    if path.is_file() or path.suffix.lower() == ".json":
        from lowtide.core.nodelink import read_problem

        if given:
            raise InputError(f"--{next(iter(given)).replace('_', '-')} is for models; {path} is already a graph")
        return Source(*read_problem(path), None)
    spec = find_spec(options.source)
    case = Case(**{name: value for name, value in (defaults or {}).items() if name in names} | given)
    from lowtide.zoo.load import load

    return Source(load(spec, case), None, asdict(case))


def progress(what: str) -> Callable[[int, int], None] | None:
    """A counter on the terminal; nothing when errors go to a file."""

    def show(done: int, total: int) -> None:
        print(f"\r{what}: {done + 1} of {total}", end="\n" if done + 1 == total else "", file=sys.stderr, flush=True)

    return show if sys.stderr.isatty() else None
