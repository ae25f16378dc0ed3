"""The tables of `lowtide profile`, from graphs and their costs alone, and their files. Imports no torch."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowtide.analysis.profile.modules import module_path, module_rows
from lowtide.analysis.profile.operators import CHAINS, Row, chain_rows, operator_type, time_s, type_rows
from lowtide.core.costs import Costs
from lowtide.core.describe import PARTS, WORKSPACE, parts_at_peak
from lowtide.core.errors import InputError
from lowtide.core.graph import Graph
from lowtide.core.simulate import eager_blocks
from lowtide.formats.files import write_text
from lowtide.formats.sheets import csv_text

Patterns = str | Sequence[str] | None
Tables = dict[str, list[Row]]

MEAN = "(mean)"
_TIMES = ("count", "time_s", "share")
_MODULES = (
    *("time_s", "share", "own_s", "forward_s", "backward_s", "update_s"),
    *("allocated_bytes", "kept_bytes", "flops", "moved_bytes", "operators"),
)
PEAK_PARTS = {f"{part.replace(' ', '_')}_bytes": part for part in (*PARTS.values(), WORKSPACE)}
COLUMNS = {
    "models": ("model", "costs", "hardware", "count", "time_s", "step_time_s", "peak_bytes", *PEAK_PARTS),
    "operators": ("model", "costs", "operator", *_TIMES),
    **dict.fromkeys(CHAINS, ("model", "costs", "chain", *_TIMES, "chain_share")),
    "modules": ("model", "costs", "module", "calls", *_MODULES),
    "calls": ("model", "costs", "module", "call", *_MODULES),
}
_AVERAGED = ("operators", *CHAINS)
_ALSO_JSON = ("modules", "calls")


@dataclass(frozen=True)
class Filter:
    """Regular expressions that are searched for in names. With no `include`, all that is not excluded passes."""

    include: tuple[re.Pattern[str], ...] = ()
    exclude: tuple[re.Pattern[str], ...] = ()

    @classmethod
    def of(cls, include: Patterns = None, exclude: Patterns = None) -> "Filter":
        return cls(_compiled(include), _compiled(exclude))

    def passes(self, *names: str) -> bool:
        def found(patterns: Iterable[re.Pattern[str]]) -> bool:
            return any(pattern.search(name) for pattern in patterns for name in names)

        return (not self.include or found(self.include)) and not found(self.exclude)

    def operators(self, graph: Graph) -> list[int]:
        """Those that pass by their type or their module's path."""
        return [at for at, op in enumerate(graph.operators) if self.passes(operator_type(op), module_path(op.module))]


def make_tables(cases: Iterable[tuple[str, Graph, Costs]], chosen: Filter | None = None) -> Tables:
    """Every table of `COLUMNS`. Cases are taken one at a time; one with no chosen operator gives no rows."""
    tables: Tables = {name: [] for name in COLUMNS}
    for label, graph, costs in cases:
        if not (selected := (chosen or Filter()).operators(graph)):
            continue
        times = {"count": len(selected), "time_s": time_s(costs, selected), "step_time_s": costs.total_s}
        _, parts = parts_at_peak(graph, eager_blocks(graph, costs), len(graph.operators))
        peak = {"peak_bytes": sum(parts.values())} | {key: parts.get(part, 0) for key, part in PEAK_PARTS.items()}
        found = {
            "models": [{"hardware": costs.hardware, **times, **peak}],
            "operators": _by_share(type_rows(graph, costs, selected)),
            **{name: _by_share(chain_rows(graph, costs, selected, links)) for name, links in CHAINS.items()},
        }
        found["modules"], found["calls"] = module_rows(graph, costs, selected)
        head = {"model": label, "costs": costs.basis}
        for name, rows in found.items():
            tables[name] += [head | row for row in rows]
    for name in _AVERAGED:
        tables[name] = _means(tables[name], COLUMNS[name], tables["models"]) + tables[name]
    return tables


def write_tables(folder: Path, tables: Tables) -> None:
    """NAME.csv for each table, and NAME.json too for modules and calls. An empty table still gets its files."""
    for name, columns in COLUMNS.items():
        rows = ([_cell(row[column]) for column in columns] for row in tables[name])
        write_text(folder / f"{name}.csv", csv_text(columns, rows))
    for name in _ALSO_JSON:
        write_text(folder / f"{name}.json", json.dumps(tables[name]) + "\n")


def _compiled(patterns: Patterns) -> tuple[re.Pattern[str], ...]:
    listed: Sequence[Any] = patterns if isinstance(patterns, list | tuple) else [patterns] * (patterns is not None)
    if not all(isinstance(pattern, str) for pattern in listed):
        raise InputError(f"the filter {patterns!r} must be a regular expression as a string, or a list of them")
    try:
        return tuple(map(re.compile, listed))
    except re.error as error:
        raise InputError(f"the filter {error.pattern!r} is not a regular expression: {error}") from None


def _means(rows: list[Row], columns: Sequence[str], models: list[Row]) -> list[Row]:
    """Each model weighs the same, and counts as zero in a row that it lacks."""
    _, _, key, *figures = columns
    bases = {model["costs"] for model in models}
    head = {"model": MEAN, "costs": bases.pop() if len(bases) == 1 else "partly estimated"}
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return _by_share(
        head | {key: name} | {figure: math.fsum(row[figure] for row in group) / len(models) for figure in figures}
        for name, group in groups.items()
    )


def _by_share(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row["share"])


def _cell(value: object) -> object:
    return " ".join(f"{name}:{count}" for name, count in value.items()) if isinstance(value, dict) else value
