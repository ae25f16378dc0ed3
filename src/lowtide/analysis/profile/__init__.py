"""`lowtide.profile`: where the time and memory of each model's step go.

Only the functions import torch, so that `tables` and `text` can be imported without it.
"""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowtide.analysis.profile.operators import Row
from lowtide.analysis.profile.tables import Filter, Patterns, make_tables, write_tables
from lowtide.analysis.profile.text import as_text
from lowtide.core.budget import format_bytes, parse_budget
from lowtide.core.costs import Costs, estimate
from lowtide.core.errors import InputError, unknown
from lowtide.core.graph import Graph
from lowtide.core.simulate import eager_plan
from lowtide.formats.files import write_text
from lowtide.zoo.spec import Case, ModelSpec, choose, known_specs

if TYPE_CHECKING:
    from lowtide.measure.profile import ProfileSettings

Source = str | PathLike[str]

COSTS = ("measure", "estimate")
_STEPS = ("eager", "planned")


@dataclass(frozen=True, repr=False)
class Profile:
    """Each field is a table: a list of rows, each a plain dict. docs/reference/profile.md has the columns."""

    models: list[Row]
    operators: list[Row]
    successors1: list[Row]
    successors2: list[Row]
    predecessors1: list[Row]
    predecessors2: list[Row]
    modules: list[Row]
    calls: list[Row]
    python: list[Row] = field(default_factory=list)

    def __repr__(self) -> str:
        return as_text(vars(self), self.python)


def profile(
    *sources: Source,
    include: Patterns = None,
    exclude: Patterns = None,
    include_models: Patterns = None,
    exclude_models: Patterns = None,
    costs: str = "measure",
    warm_up: int = 1,
    repeats: int = 3,
    threads: int | None = None,
    python: str | bool = False,
    budget: float | str | None = None,
    output: Source | None = None,
    **settings: Any,
) -> Profile:
    """Time by operator type and by chain, and time, memory and work by module.

    Args:
        sources: models. With none, the filters on models choose among the known ones.
        include, exclude: regular expressions, searched for in each operator's type and in its module's path.
        include_models, exclude_models: the same for the models' names.
        costs: "measure" runs each distinct operator alone; "estimate" runs nothing.
        warm_up, repeats, threads: for measuring.
        python: "eager" (or True) or "planned" also runs that step on real weights, for the interpreter's own time.
        budget: of the planned step.
        output: a folder for the CSV, JSON and .prof files.
        settings: of the models, such as `mode`, `batch_size`, `seq_len` and `options`.
    """
    from lowtide.measure import profile as measuring
    from lowtide.zoo.load import load

    chosen, step = Filter.of(include, exclude), "eager" if python is True else python or ""
    if costs not in COSTS:
        raise unknown("kind of costs", costs, COSTS)
    if step and step not in _STEPS:
        raise unknown("step for the Python profile", step, _STEPS)
    if parse_budget(budget) != parse_budget(None) and step != "planned":
        raise InputError("a budget applies only to the planned step; add `--python planned`, or leave it out")
    folder = None if output is None else _writable(Path(output))
    specs, case = _models(sources, Filter.of(include_models, exclude_models), settings)
    device = case.device if step or costs == "measure" else "cpu"
    how = measuring.ProfileSettings(device, threads, warm_up, repeats, transfers=False)

    graphs = {name: load(spec, case) for name, spec in specs.items()}  # all first, so that a refusal comes early
    empty = [name for name, graph in graphs.items() if not chosen.operators(graph)]
    graphs = {name: graph for name, graph in graphs.items() if name not in empty}
    if not graphs:
        raise InputError("no operator passes the filters; they look at types (addmm) and module paths (layer1.0.conv1)")
    if empty:
        warnings.warn(f"lowtide leaves out {', '.join(empty)}, where no operator passes the filters", stacklevel=2)
    for graph in graphs.values() if step else ():
        _require_runnable(graph, case, step)
    known: dict[str, Any] = {}

    def costs_of(graph: Graph) -> Costs:
        return estimate(graph, case.device) if costs == "estimate" else measuring.profile(graph, how, known)

    tables = make_tables(((name, graph, costs_of(graph)) for name, graph in graphs.items()), chosen)
    if folder:
        write_tables(folder, tables)
    trees = [_interpreter(specs[name], case, step, budget, how, folder) for name in graphs] if step else []
    if folder and trees:
        write_text(folder / "python.json", json.dumps(trees) + "\n")
    return Profile(**tables, python=trees)


def _models(sources: Sequence[Source], chosen: Filter, settings: dict[str, Any]) -> tuple[dict[str, ModelSpec], Case]:
    if not sources and chosen == Filter():
        raise InputError("name a model, or choose among the known ones with `--include-models REGEX`")
    sources = sources or [name for name, spec in known_specs().items() if not spec.missing]
    found = [choose(source, **settings) for source in sources]
    specs = {spec.name: spec for spec, _ in found if chosen.passes(spec.name)}
    if not specs:
        raise InputError(f"the filters on models leave none of: {', '.join(spec.name for spec, _ in found)}")
    return specs, found[0][1]


def _writable(folder: Path) -> Path:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"cannot write into {folder}: {existing} is not a writable folder; name another")
    return folder


def _require_runnable(graph: Graph, case: Case, step: str) -> None:
    if case.ranks > 1:
        raise InputError("the interpreter's time is measured in one process; leave out the ranks")
    needed_bytes = eager_plan(graph, estimate(graph)).eager_peak_bytes if step == "eager" else graph.resident_bytes
    machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if case.device == "cpu" and needed_bytes > machine_bytes:
        raise InputError(
            f"the Python profile runs the step, and {graph.name} needs at least {format_bytes(needed_bytes)} of this "
            f"machine's {format_bytes(machine_bytes)}; use a smaller batch or fewer layers"
        )


def _interpreter(
    spec: ModelSpec, case: Case, kind: str, budget: float | str | None, how: "ProfileSettings", folder: Path | None
) -> Row:
    import torch

    from lowtide.analysis.profile.python import python_time, write_prof
    from lowtide.zoo.build import blaming, build

    work = build(spec, case)
    function: Callable[..., Any] = work.step
    if kind == "planned":
        from lowtide.runtime.step import optimize

        function = optimize(work.step, *work.state, budget=budget)
    step = partial(function, *work.args, **work.kwargs)
    with _threads(how.threads), torch.random.fork_rng(devices=[]), blaming(f"run {spec.name}"):
        for _ in range(1 + how.warm_up):  # the first plans, and makes the optimizer's state
            step()
        found = {"model": spec.name, "step": kind, **python_time(step, how.repeats)}
        if folder:
            write_prof(folder / (re.sub(r"[^\w.-]+", "_", spec.name).strip("._") + f".{kind}.prof"), step, how.repeats)
    return found


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    if count is None:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
