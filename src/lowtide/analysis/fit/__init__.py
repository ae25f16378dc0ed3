"""`lowtide.fit`: the largest batch within a budget, for eager and for each lever."""

import math
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from lowtide.analysis.fit.batches import Batches
from lowtide.analysis.fit.result import Fit, summarise
from lowtide.analysis.fit.search import BatchSearch
from lowtide.core.budget import Budget, format_bytes, parse_bytes
from lowtide.core.costs import Costs, estimate
from lowtide.core.errors import InputError, unknown
from lowtide.core.graph import Graph, Tiling
from lowtide.core.progress import working
from lowtide.planning.plan import plan
from lowtide.planning.request import Outcome, PlanRequest, Target
from lowtide.solve.budgets import LOWEST_TIME_RATIO
from lowtide.solve.limits import Limits
from lowtide.zoo.spec import Case, ModelSpec, choose

GROWN = ("batch-size", "seq-len")
_STATE_SHARE = 0.25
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
    exact: bool = True,
    grow: str = "batch-size",
    **settings: Any,
) -> Fit:
    """The largest batch for eager, and with reordering, tiles, recomputation and spills. Each has a checked plan.

    Args:
        source: a model's name, a Hugging Face id or config folder, or `package.module:factory`.
        budget: bytes, as in `24e9` or `"24GiB"`.
        costs: "measure" runs each distinct operator alone; "estimate" runs nothing, and counts no workspaces.
        max_slowdown: how many times as long as eager's a step may take.
        timeout: seconds for planning each answer. Finding its size takes about as long again.
        threads: for measuring.
        exact: False also allows tiles that round differently.
        grow: "seq-len" finds the longest sequence instead, at `batch_size`.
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
    if not isinstance(exact, bool):
        raise InputError(f"exact is {exact!r}; it must be True or False")
    if (grown := str(grow).replace("-", "_")) not in ("batch_size", "seq_len"):
        raise unknown("size to grow", grow, GROWN)
    if grown in settings:
        what = "batch size" if grown == "batch_size" else "sequence length"
        raise InputError(f"the {what} is what `fit` finds; leave it out, or plan that batch with `lowtide plan`")
    spec, case = choose(source, **settings)
    with working("searching for the largest step that fits"):
        capturing = _Capturing(spec, case, grown, costs == "measure", threads, exact)
        request = PlanRequest(
            Budget(budget_bytes), Limits.after(timeout), exact=exact, fusion=False, slowdown=max_slowdown
        )
        search = BatchSearch(capturing.whole, capturing.target, request, capturing.planned)
        return summarise(spec, case, grown, request, search.answers(partial(capturing.tiled, max_slowdown)))


class _Capturing:
    """Captures the model at any size. All sizes share what was measured."""

    def __init__(
        self, spec: ModelSpec, case: Case, grown: str, measuring: bool, threads: int | None, exact: bool
    ) -> None:
        from lowtide.measure.profile import ProfileSettings

        self._spec, self._case, self._grown, self._measuring, self._exact = spec, case, grown, measuring, exact
        self._settings = ProfileSettings(case.device if measuring else "cpu", threads, repeats=1)
        self._known: dict[str, Any] = {}
        self._first: Costs | None = None
        self._graphs: dict[int, Graph] = {}
        self.target, self.whole = Target.named(case.device), self._batches(None)

    def planned(self, size: int, request: PlanRequest) -> Outcome:
        whole = self._graph(size)
        return plan(whole, self.target, request, lambda g: self.whole[size].costs if g is whole else self._costs(g))

    def _batches(self, tiling: Tiling | None) -> Batches:
        from lowtide.zoo.huggingface import longest_sequence

        if self._grown == "batch_size":
            return Batches(partial(self._at, tiling), self._spec.batch_size(self._case))
        longest = longest_sequence(self._spec) if self._spec.transformers else None
        return Batches(partial(self._at, tiling), 2, longest or math.inf, lengths=True)

    def tiled(self, slowdown: float, size: int) -> Batches | None:
        """The finest within this slowdown. The other levers go far beyond this size, so the state counts for less."""
        from lowtide.planning.tiling import levels

        tilings = (level.graph.tiling for level in levels(self._graph(size), self._exact, _STATE_SHARE))
        allowed = [each for each in tilings if each and 1 + each.added_time <= slowdown]
        return self._batches(allowed[-1]) if allowed else None

    def _graph(self, size: int) -> Graph:
        from lowtide.zoo.load import load

        if size not in self._graphs:
            sizes: dict[str, Any] = {self._grown: size}
            self._graphs[size] = load(self._spec, replace(self._case, **sizes))
        return self._graphs[size]

    def _at(self, tiling: Tiling | None, size: int) -> tuple[Graph, Costs]:
        from lowtide.planning.tiling import assume_same_bits
        from lowtide.rewrite import tiles

        graph = self._graph(size)
        if tiling and tiles.holds(graph, tiling, assume_same_bits if tiling.exact else None):
            graph = tiles.tiled(graph, tiling)
        return graph, self.target.completed(graph, self._costs(graph))

    def _costs(self, graph: Graph) -> Costs:
        from lowtide.measure.profile import profile

        if not self._measuring:
            return estimate(graph, self._case.device)
        costs = profile(graph, replace(self._settings, transfers=self._first is None), self._known)
        self._first = self._first or costs
        return replace(costs, transfers=self._first.transfers)
