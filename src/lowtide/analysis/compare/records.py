"""What a comparison is asked to run, and what it found, as plain data. Imports no torch."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from lowtide.core.budget import format_bytes
from lowtide.core.columns import aligned
from lowtide.core.errors import InputError
from lowtide.formats.sheets import csv_text
from lowtide.zoo.spec import Case, ModelSpec

KINDS = ("eager", "checkpoint", "chunked", "compile", "lowtide")
OK = "ok"


@dataclass(frozen=True)
class Method:
    kind: str
    label: str
    options: Mapping[str, Any] = field(default_factory=dict)
    """For `lowtide`, the keywords of `optimize`; for `compile`: backend, dynamic and activation_memory_budget."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Added to its process's."""


@dataclass(frozen=True)
class CompareSettings:
    steps: int = 5
    threads: int | None = None
    method_timeout_s: float = 1800
    snapshots: str | None = None
    """A folder."""

    def __post_init__(self) -> None:
        for name, count in (("steps", self.steps), ("threads", 1 if self.threads is None else self.threads)):
            if type(count) is not int or count < 1:
                raise InputError(f"{name} is {count!r}; it must be a whole number above zero")
        if not is_number(self.method_timeout_s) or self.method_timeout_s <= 0:
            raise InputError(f"the timeout of a method is {self.method_timeout_s!r}; it must be seconds above zero")


@dataclass(frozen=True)
class Row:
    """One method's figures, all measured but the promise; None is not known. See docs/reference/compare.md."""

    method: str
    label: str
    status: str
    cause: str = ""
    setup_s: float | None = None
    first_call_s: float | None = None
    compile_s: float | None = None
    step_s: float | None = None
    step_stdev_s: float | None = None
    speedup: float | None = None
    cold_peak_bytes: int | None = None
    warm_peak_bytes: int | None = None
    compression_ratio: float | None = None
    reserved_peak_bytes: int | None = None
    promised_peak_bytes: int | None = None
    equal: bool | None = None
    first_result_difference: float | None = None
    last_result_difference: float | None = None
    state_difference: float | None = None
    graphs: int | None = None
    graph_breaks: int | None = None
    snapshot: str | None = None
    note: str = ""


@dataclass(frozen=True)
class Comparison:
    model: str
    case: dict[str, Any]
    hardware: str
    steps: int
    rows: tuple[Row, ...]

    def __str__(self) -> str:
        case = self.case
        title = f"{self.model}, {case['mode']}, batch {case['batch_size']}"
        title += ", clipping" * bool(case.get("clip"))
        title += f", {case['autocast']} autocast" if case["autocast"] else ""
        title += f": measured on {self.hardware}" if self.hardware else ""
        table = [(r.label, *(_cells(r) if r.status == OK else [f"{r.status}: {r.cause}"])) for r in self.rows]
        lines = [title, "", *aligned([("", *_HEADINGS), *table])]
        notes = [f"{row.label}: {row.note}" for row in self.rows if row.note]
        return "\n".join([*lines, "", _LEGEND.format(steps=self.steps), *notes])


_HEADINGS = ("first call", "compiling", "step", "speed-up", "cold peak", "warm peak", "compression", "equal")
_LEGEND = "A step is the median of {steps}, ± their standard deviation. Speed-up and compression: eager's over its own."


def _cells(row: Row) -> tuple[str, ...]:
    def seconds(time_s: float | None) -> str:
        return "" if time_s is None else f"{time_s:.2f} s" if time_s >= 1 else f"{1000 * time_s:.1f} ms"

    def ratio(value: float | None) -> str:
        return "" if value is None else f"{value:.2f}x"

    spread = "" if row.step_stdev_s is None or not row.step_s else f" ±{row.step_stdev_s / row.step_s:.0%}"
    peaks = ("" if size is None else format_bytes(size) for size in (row.cold_peak_bytes, row.warm_peak_bytes))
    times = seconds(row.first_call_s), seconds(row.compile_s), seconds(row.step_s) + spread, ratio(row.speedup)
    return *times, *peaks, ratio(row.compression_ratio), {True: "yes", False: "no", None: ""}[row.equal]


def as_json(comparison: Comparison) -> dict[str, Any]:
    return asdict(comparison) | {"rows": [asdict(row) for row in comparison.rows]}


def as_csv(*comparisons: Comparison) -> str:
    """One line a row, led by its model and case."""
    cases = dict.fromkeys(key for comparison in comparisons for key in comparison.case)
    rows = (
        {"model": found.model, **found.case, **asdict(row), "hardware": found.hardware}
        for found in comparisons
        for row in found.rows
    )
    return csv_text(["model", *cases, *(each.name for each in fields(Row)), "hardware"], rows)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True)
class Job:
    spec: ModelSpec
    case: Case
    method: Method
    settings: CompareSettings
    reference: str
    """The folder of eager's results and final state."""
    leads: bool
    """Whether it writes those, or is held against them."""
    snapshot: str | None
    """A path, less its suffix."""
