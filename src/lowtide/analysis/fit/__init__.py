"""`lowtide.fit`: the largest batch within a budget, for eager and for each lever."""

import math
from dataclasses import replace
from os import PathLike
from typing import Any

from lowtide.analysis.fit.batches import Batches
from lowtide.analysis.fit.result import Fit, summarise
from lowtide.analysis.fit.search import Fitter
from lowtide.core.budget import format_bytes, parse_bytes
from lowtide.core.costs import Costs, estimate
from lowtide.core.errors import InputError, unknown
from lowtide.core.graph import Graph
from lowtide.core.progress import working
from lowtide.solve.planner import LOWEST_TIME_RATIO
from lowtide.zoo.spec import Case, ModelSpec, choose

_MAX_BUDGET_BYTES = 2**50
"""The solvers count bytes in 64 bits."""
_BUDGET_FORMS = "a number of bytes such as 24GiB or 6e9. A share of eager's peak, or 'min', needs a batch size"


def fit(
    source: str | PathLike[str],
    budget: float | str,
    *,
    costs: str = "measure",
    max_slowdown: float = LOWEST_TIME_RATIO,
    timeout: float = 30,
    threads: int | None = None,
    **settings: Any,
) -> Fit:
    """The largest batch for eager, for reordering, for recomputation and for spills. Each has a checked plan.

    Args:
        source: a model's name, a Hugging Face id or config folder, or `package.module:factory`.
        budget: bytes, as in `24e9` or `"24GiB"`.
        costs: "measure" runs each distinct operator alone; "estimate" runs nothing, and counts no workspaces.
        max_slowdown: how many times as long as eager's a step may take.
        timeout: seconds for the solvers, in all.
        threads: for measuring.
        settings: of the model, such as `mode`, `seq_len`, `optimizer`, `dtype` and `options`.

    A lever that fits no batch has a `batch_size` of None, and the peak that it needs for the smallest.
    """
    budget_bytes = parse_bytes(budget, "budget", _BUDGET_FORMS)
    if budget_bytes > _MAX_BUDGET_BYTES:
        raise InputError(f"budget {budget!r} is too large; the limit is {format_bytes(_MAX_BUDGET_BYTES)}")
    if costs not in ("measure", "estimate"):
        raise unknown("kind of costs", costs, ("measure", "estimate"))
    for name, given, least in (("the largest slowdown", max_slowdown, 1), ("the timeout", timeout, 0)):
        if isinstance(given, bool) or not isinstance(given, int | float) or not least <= given < math.inf:
            raise InputError(f"{name} is {given!r}; it must be a number, {least} or more")
    if "batch_size" in settings:
        raise InputError("the batch size is what `fit` finds; leave it out, or plan that batch with `lowtide plan`")
    spec, case = choose(source, **settings)
    capturing = _Capturing(spec, case, costs == "measure", threads)
    batches = Batches(capturing.at, spec.batch_size(case))
    fitter = Fitter(batches, budget_bytes, max_slowdown, timeout, _has_arena(case))
    with working("searching for the largest step that fits"):
        return summarise(spec.name, case, fitter)


class _Capturing:
    """Captures the model at any batch size. All batches share what was measured."""

    def __init__(self, spec: ModelSpec, case: Case, measuring: bool, threads: int | None) -> None:
        from lowtide.measure.profile import ProfileSettings

        self._spec, self._case, self._measuring = spec, case, measuring
        self._settings = ProfileSettings(case.device if measuring else "cpu", threads, repeats=1)
        self._known: dict[str, Any] = {}
        self._first: Costs | None = None

    def at(self, batch_size: int) -> tuple[Graph, Costs]:
        from lowtide.measure.profile import profile
        from lowtide.zoo.load import load

        graph = load(self._spec, replace(self._case, batch_size=batch_size))
        if not self._measuring:
            return graph, estimate(graph, self._case.device)
        costs = profile(graph, replace(self._settings, transfers=self._first is None), self._known)
        self._first = self._first or costs
        return graph, replace(costs, transfers=self._first.transfers)


def _has_arena(case: Case) -> bool:
    from lowtide.device.arena import arena

    return case.device == "cpu" and arena() is not None
