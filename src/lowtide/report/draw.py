"""A graph for Graphviz. A large one is folded by module and keeps only its heaviest edges, so that layout ends."""

import shutil
import subprocess
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import takewhile
from pathlib import Path

from lowtide.core.budget import format_bytes
from lowtide.core.errors import InputError
from lowtide.core.graph import Graph, Operator, Phase
from lowtide.formats.files import write_bytes, write_text

TEXT_SUFFIXES = (".dot", ".gv")
IMAGE_SUFFIXES = (".svg", ".png", ".pdf")
MAX_NODES = 300
MAX_GROUPS = 150
MAX_EDGES = 600
_LAYOUT_S = 120
_DEEPEST = 10
_LABEL_LENGTH = 60
_COLOURS = {Phase.FORWARD: "#d7eef3", Phase.BACKWARD: "#fbe8c8", Phase.UPDATE: "#e6dcf0"}


def check_drawable(path: Path) -> None:
    """Refuse a format that is unknown, or whose program is missing."""
    if path.suffix.lower() not in TEXT_SUFFIXES + IMAGE_SUFFIXES:
        raise InputError(f"cannot draw to {path}: end its name in one of {', '.join(TEXT_SUFFIXES + IMAGE_SUFFIXES)}")
    if path.suffix.lower() in IMAGE_SUFFIXES and not shutil.which("dot"):
        raise InputError(
            f"drawing to {path} needs Graphviz's `dot`. Run: sudo apt-get install graphviz (on macOS: brew install "
            f"graphviz), or draw to {path.with_suffix('.dot')}, which needs no program"
        )


def write_drawing(path: Path, graph: Graph) -> None:
    check_drawable(path)
    if path.suffix.lower() in TEXT_SUFFIXES:
        write_text(path, dot(graph))
        return
    way_out = f"draw to {path.with_suffix('.dot')} instead"
    command = ["dot", f"-T{path.suffix.lower()[1:]}"]
    try:
        done = subprocess.run(command, input=dot(graph).encode(), capture_output=True, timeout=_LAYOUT_S, check=False)
    except (subprocess.TimeoutExpired, OSError) as error:
        raise InputError(f"Graphviz did not finish ({error}); {way_out}") from None
    if done.returncode:
        cause = " ".join(done.stderr.decode(errors="replace").split())[:200]
        raise InputError(f"Graphviz failed with status {done.returncode} ({cause}); {way_out}")
    write_bytes(path, done.stdout)


def dot(graph: Graph) -> str:
    """Nodes are operators or groups of them, coloured by phase; an edge carries the values that its head reads."""
    keys, folding = _grouping(graph.operators)
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    members: list[list[Operator]] = [[] for _ in numbers]
    carried: dict[tuple[int, int], set[int]] = {}
    for key, operator in zip(keys, graph.operators, strict=True):
        members[numbers[key]].append(operator)
        for value in operator.reads:
            if value in graph.producers and (source := keys[graph.producers[value]]) != key:
                carried.setdefault((numbers[source], numbers[key]), set()).add(value)
    edges = Counter({pair: sum(graph.sizes_bytes[value] for value in values) for pair, values in carried.items()})
    kept = dict(edges.most_common(MAX_EDGES))
    omitted = f"the heaviest {len(kept):,} of {len(edges):,} edges" if len(kept) < len(edges) else ""
    title = _quoted(graph.name, f"{len(graph.operators):,} operators", folding, omitted)
    lines = [
        "digraph step {",
        f'  graph [label={title}, labelloc=t, fontname="Helvetica", ranksep=0.3, nslimit=0.5, mclimit=0.5];',
        '  node [shape=box, style="filled,rounded", color="#7f8b96", fontname="Helvetica", fontsize=10];',
        '  edge [color="#7f8b96", arrowsize=0.6];',
    ]
    for number, group in enumerate(members):
        lines.append(f'  n{number} [label={_label(graph, group)}, fillcolor="{_COLOURS[group[0].phase]}"];')
    heaviest = max(kept.values(), default=0) or 1
    for (tail, head), size_bytes in sorted(kept.items()):
        width = 0.5 + 2.5 * (size_bytes / heaviest) ** 0.5
        lines.append(f'  n{tail} -> n{head} [penwidth={width:.1f}, tooltip="{format_bytes(size_bytes)}"];')
    return "\n".join([*lines, "}", ""])


def _grouping(operators: Sequence[Operator]) -> tuple[Sequence[Hashable], str]:
    """Each operator's group, and how they were chosen: the finest modules that are few enough, or else runs."""
    if len(operators) <= MAX_NODES:
        return range(len(operators)), ""
    paths = [operator.module.split(".") for operator in operators]
    for depth in range(min(_DEEPEST, max(map(len, paths))), 0, -1):
        keys = [(operator.phase, *path[:depth]) for operator, path in zip(operators, paths, strict=True)]
        if len(set(keys)) <= MAX_GROUPS:
            if len({key[1:] for key in keys}) > 1:
                return keys, "grouped by module and phase"
            break
    length = -(-len(operators) // MAX_GROUPS)
    return [index // length for index in range(len(operators))], f"grouped in runs of {length:,}"


def _label(graph: Graph, group: list[Operator]) -> str:
    first, made = group[0], format_bytes(sum(graph.sizes_bytes[value] for each in group for value in each.makes))
    if len(group) == 1:
        return _quoted(str(first.name), first.module, made if first.makes else "in place" * bool(first.writes))
    paths = zip(*(each.module.split(".") for each in group), strict=False)
    shared = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, paths))
    return _quoted(shared or f"{first.name} to {group[-1].name}", f"{len(group):,} operators", f"make {made}")


def _quoted(*lines: str) -> str:
    """A label that Graphviz shows as written: it would read backslashes and HTML entities even within quotes."""
    short = (line if len(line) <= _LABEL_LENGTH else f"…{line[1 - _LABEL_LENGTH :]}" for line in lines if line)
    printable = ("".join(letter if letter.isprintable() else "?" for letter in line) for line in short)
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(line.translate(escapes) for line in printable) + '"'
