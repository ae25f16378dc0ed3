"""A profile as a person reads it: the top of each table."""

from collections.abc import Iterator, Sequence

from lowtide.analysis.profile.modules import STEP
from lowtide.analysis.profile.operators import Row
from lowtide.analysis.profile.tables import MEAN, PEAK_PARTS, Tables
from lowtide.core.budget import format_bytes
from lowtide.core.columns import aligned

_ROWS = 10
_MODULE_ROWS = 24
_LEAST_SHARE = 0.01
"""Of the interpreter's time, for a line of the call tree."""
_CHAINS = {"successors2": "Operators with their successors", "predecessors2": "Operators with their predecessors"}
_FIGURES = ("time", "share", "allocated", "kept", "GFLOPs", "moved")


def format_time(time_s: float) -> str:
    scale, unit = (1, "s") if time_s >= 1 else (1e3, "ms") if time_s >= 1e-3 or not time_s else (1e6, "us")
    return f"{time_s * scale:,.{2 if scale == 1 else 1}f} {unit}"


def as_text(tables: Tables, python: Sequence[Row]) -> str:
    several = len(tables["models"]) > 1
    sections = []
    for model in tables["models"]:
        own = {name: [row for row in rows if row["model"] == model["model"]] for name, rows in tables.items()}
        sections += [_peak(model), [_heading(model)], _modules(own["modules"]), _calls(own["calls"])]
        sections += [_shares("Operator types", "operator", own["operators"])]
        if not several:
            sections += [_shares(title, "chain", own[name]) for name, title in _CHAINS.items()]
        sections += [_python(found) for found in python if found["model"] == model["model"]]
    if several:
        mean = {name: [row for row in rows if row["model"] == MEAN] for name, rows in tables.items()}
        sections.append([f"Mean of {len(tables['models'])} models, costs {mean['operators'][0]['costs']}"])
        sections.append(_shares("Operator types", "operator", mean["operators"]))
        sections += [_shares(title, "chain", mean[name]) for name, title in _CHAINS.items()]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _peak(model: Row) -> list[str]:
    parts = sorted(((model[key], part) for key, part in PEAK_PARTS.items() if model[key]), reverse=True)
    rows = [(f"  {part}", format_bytes(size), f"{size / model['peak_bytes']:.1%}") for size, part in parts]
    return [f"{model['model']}: eager's peak is {format_bytes(model['peak_bytes'])} (simulated)", *aligned(rows)]


def _heading(model: Row) -> str:
    part = f" of the step's {format_time(model['step_time_s'])}" * (model["time_s"] != model["step_time_s"])
    where = f" on {model['hardware']}" if model["hardware"] else ""
    size = f"{model['count']:,} operators, {format_time(model['time_s'])}{part}"
    return f"Time: {size}; costs {model['costs']}{where}"


def _shares(title: str, key: str, rows: Sequence[Row]) -> list[str]:
    def line(name: str, group: Sequence[Row]) -> tuple[str, ...]:
        count, time_s, share = (sum(row[figure] for row in group) for figure in ("count", "time_s", "share"))
        return f"  {name}", f"{round(count, 1):,g}", format_time(time_s), f"{share:.1%}"

    lines = [line(row[key], [row]) for row in rows[:_ROWS]]
    rest = [line(f"({len(rows) - _ROWS} more)", rows[_ROWS:])] * (len(rows) > _ROWS)
    return aligned([(title, "count", "time", "share"), *lines, *rest])


def _modules(rows: Sequence[Row]) -> list[str]:
    """The dearest modules. A parent costs at least as much as its child, so it is always shown too."""
    dearest = {row["module"] for row in sorted(rows, key=lambda row: -row["time_s"])[:_MODULE_ROWS]}
    shown = [row for row in rows if row["module"] in dearest]
    lines = [(_indented(row["module"]), str(row["calls"]), *_figures(row)) for row in shown]
    return aligned([("Modules", "calls", *_FIGURES), *lines]) + _more(len(rows) - len(shown))


def _indented(path: str) -> str:
    return f"  {path}" if path == STEP else "  " * (path.count(".") + 2) + path.rpartition(".")[2]


def _calls(rows: Sequence[Row]) -> list[str]:
    shown = sorted(rows, key=lambda row: -row["time_s"])[:_ROWS]
    lines = [(f"  {row['module']}", str(row["call"]), *_figures(row)) for row in shown]
    return aligned([("Shared modules", "call", *_FIGURES), *lines]) + _more(len(rows) - len(shown)) if rows else []


def _figures(row: Row) -> tuple[str, ...]:
    allocated, kept, moved = (format_bytes(row[f"{name}_bytes"]) for name in ("allocated", "kept", "moved"))
    return format_time(row["time_s"]), f"{row['share']:.1%}", allocated, kept, f"{row['flops'] / 1e9:,.2f}", moved


def _more(count: int) -> list[str]:
    return [f"  and {count:,} smaller ones"] * (count > 0)


def _python(found: Row) -> list[str]:
    def lines(frame: Row, depth: int) -> Iterator[str]:
        times = f"{format_time(frame['time_s']):>10} {format_time(frame['own_s']):>10}"
        yield f"{times} {round(frame['calls'], 1):>7,g}  {' ' * depth}{frame['function']}"
        for child in frame["children"]:
            if child["time_s"] >= _LEAST_SHARE * found["python_s"]:
                yield from lines(child, depth + 1)

    times = f"{format_time(found['python_s'])}, beside {format_time(found['operators_s'])} in operators"
    title = f"The interpreter's time in the {found['step']} step: {times}; measured while tracing, which slows it"
    return [title, f"{'time':>10} {'own':>10} {'calls':>7}", *lines(found["tree"], 0)]
