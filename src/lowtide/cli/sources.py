"""Turns a SOURCE on the command line into a graph: a model that is captured, or a graph file."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from lowtide.cli.arguments import assignment, count
from lowtide.core.costs import Costs
from lowtide.core.errors import InputError
from lowtide.core.graph import Graph
from lowtide.core.progress import working
from lowtide.formats.files import read_bytes
from lowtide.zoo.spec import AUTOCASTS, DEVICES, DTYPES, MODES, OPTIMIZERS, Case, choose

MODEL_HELP = "a model's name, a Hugging Face id or config folder, or package.module:factory"
SOURCE_HELP = f"{MODEL_HELP}; or a graph file (lowtide's own, or NetworkX node-link)"
_SETTINGS = (*(each.name for each in fields(Case)), "options", "trust_remote_code")


@dataclass(frozen=True)
class Source:
    graph: Graph
    costs: Costs | None
    """Only a node-link graph brings its own."""
    case: dict[str, Any] | None


def add_model_flags(parser: argparse.ArgumentParser, batch_help: str = "default: 1") -> None:
    group = parser.add_argument_group("for a model")
    group.add_argument("--mode", choices=MODES, help="default: train")
    group.add_argument("--batch-size", type=count, metavar="N", help=batch_help)
    group.add_argument("--seq-len", type=count, metavar="N", help="default: the model's own")
    group.add_argument("--optimizer", choices=tuple(OPTIMIZERS), type=str.lower, help="default: sgd")
    group.add_argument("--clip", action="store_const", const=True, help="clip the gradients' norm, as a Trainer does")
    group.add_argument("--dtype", choices=DTYPES, help="default: float32")
    group.add_argument("--autocast", choices=AUTOCASTS, nargs="?", const="bfloat16", help="default: off")
    group.add_argument("--device", choices=DEVICES, help="default: cpu")
    group.add_argument("--ranks", type=count, metavar="N", help="data-parallel ranks; sizes are per rank (default: 1)")
    group.add_argument("--shard", action="store_const", const=True, help="the ranks use fully_shard, in place of DDP")
    group.add_argument("--link-rate", type=float, metavar="GB/S", help="between ranks (default: 1 on cpu, 50 on cuda)")
    group.add_argument("--lora", type=count, metavar="RANK", help="freeze a Hugging Face model, and train adapters")
    group.add_argument(
        "--option",
        dest="options",
        type=assignment,
        action="append",
        metavar="KEY=VALUE",
        help="for the model's config or constructor, such as num_hidden_layers=4; may be repeated",
    )
    group.add_argument(
        "--trust-remote-code", action="store_const", const=True, help="run the code that a Hugging Face model brings"
    )


def model_settings(options: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as `choose` takes them."""
    given = {name: getattr(options, name) for name in _SETTINGS if getattr(options, name) is not None}
    return given | ({"options": dict(given["options"])} if "options" in given else {})


def load_source(options: argparse.Namespace, defaults: dict[str, Any] | None = None) -> Source:
    """`defaults` are the settings that a plan records. A file cannot ask for trust, nor pass options to code."""
    given = model_settings(options)
    path = Path(options.source)
    if ((path.exists() and not path.is_dir()) or path.suffix.lower() == ".json") and not _is_model_config(path):
        from lowtide.formats.nodelink import read_problem

        if given:
            flag = next(iter(given)).replace("_", "-").replace("options", "option")
            raise InputError(f"--{flag} is for models; {path} is already a graph")
        return Source(*read_problem(path), None)
    recorded = {each.name: defaults[each.name] for each in fields(Case) if defaults and each.name in defaults}
    spec, case = choose(options.source, **recorded | given)
    with working("importing PyTorch"):
        from lowtide.zoo.load import load

    with output_aside():
        return Source(load(spec, case), None, asdict(case))


def _is_model_config(path: Path) -> bool:
    return path.name == "config.json" and path.is_file() and b'"model_type"' in read_bytes(path)


@contextmanager
def output_aside() -> Iterator[None]:
    """What a model's own code prints, or a program that it starts, goes with the errors and stays out of `--json`."""
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
