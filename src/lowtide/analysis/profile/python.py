"""Where the interpreter's own time goes in a real step.

The tree comes from PyTorch's profiler, which sees operators as well as Python's frames and so can take their time
out. cProfile cannot: it charges the kernel behind `x + y` to the Python function around it.
"""

import cProfile
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from lowtide.analysis.profile.operators import Row
from lowtide.core.errors import InputError

_PYTHON, _OPERATOR = "python_function", "cpu_op"
_INSTANCE = re.compile(r"( of \S+ object)? at 0x[0-9a-f]+|(?<=^nn\.Module: )(\S+)_\d+$")
_WRAPPER = ": _call_impl"


@dataclass
class _Frame:
    """One function at one place in the tree, over all its calls."""

    calls: int = 0
    own_us: float = 0.0
    children: dict[str, "_Frame"] = field(default_factory=dict)

    def row(self, name: str, steps: int) -> Row:
        children = [child.row(called, steps) for called, child in self.children.items()]
        own_s = max(0.0, self.own_us) / 1e6 / steps
        return {
            "function": name,
            "calls": self.calls / steps,
            "time_s": own_s + sum(child["time_s"] for child in children),
            "own_s": own_s,
            "children": sorted(children, key=lambda child: -child["time_s"]),
        }


def python_time(step: Callable[[], object], repeats: int) -> Row:
    """The interpreter's time for one step, that of the operators, and the tree of calls."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], with_stack=True) as profiler:
        _steps(step, repeats)
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(trace := Path(folder, "trace.json")))
        events = json.loads(trace.read_bytes())["traceEvents"]
    return call_tree(events, repeats)


def call_tree(events: Iterable[dict[str, Any]], steps: int) -> Row:
    """From Chrome trace events. Each moment under `_steps` goes to the innermost frame or operator that is running."""
    spans = [event for event in events if event.get("cat") in (_PYTHON, _OPERATOR)]
    top = next((event for event in spans if event["name"].endswith(f": {_steps.__name__}")), None)
    if top is None:
        raise InputError("PyTorch's profiler saw no Python frames. Stop any other profiler or debugger, and try again")
    root, operators = _Frame(steps, top["dur"]), _Frame()
    running = [(top["ts"] + top["dur"], root, root)]  # when it ends, who is charged, and the innermost Python frame
    inside = (e for e in spans if e is not top and e["tid"] == top["tid"] and top["ts"] < _middle(e) < running[0][0])
    for event in sorted((e for e in inside if e["dur"] <= top["dur"]), key=lambda e: (e["ts"], -e["dur"])):
        while running[-1][0] <= _middle(event):
            running.pop()
        _, outer, frame = running[-1]
        if event["cat"] == _PYTHON and not event["name"].endswith(_WRAPPER):
            frame = frame.children.setdefault(_INSTANCE.sub(r"\2", event["name"]), _Frame())
            frame.calls += 1
        charged = frame if event["cat"] == _PYTHON else operators
        outer.own_us -= event["dur"]
        charged.own_us += event["dur"]
        running.append((event["ts"] + event["dur"], charged, frame))
    tree = root.row("(step)", steps)
    return {"python_s": tree["time_s"], "operators_s": operators.own_us / 1e6 / steps, "tree": tree}


def write_prof(path: Path, step: Callable[[], object], repeats: int) -> None:
    """cProfile's figures for these steps, as pstats and its viewers read them."""
    with cProfile.Profile() as profiler:
        _steps(step, repeats)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            profiler.dump_stats(whole := Path(folder, path.name))
            whole.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _steps(step: Callable[[], object], repeats: int) -> None:
    for _ in range(repeats):
        step()


def _middle(event: dict[str, Any]) -> float:
    """Edges are rounded, so nesting is judged here."""
    return event["ts"] + event["dur"] / 2
