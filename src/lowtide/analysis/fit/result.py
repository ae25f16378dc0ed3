"""What `lowtide.fit` returns, and its table."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from lowtide.analysis.fit.search import Attempt
from lowtide.analysis.profile.text import format_time
from lowtide.core.budget import format_bytes
from lowtide.core.columns import aligned
from lowtide.core.costs import BUSY
from lowtide.planning.request import PlanRequest
from lowtide.report.timeline import KINDS, eager_timeline, plan_timeline
from lowtide.zoo.huggingface import sequence_length
from lowtide.zoo.spec import Case, ModelSpec

_LEVERS = ("eager", "reorder", "tile", "recompute", "spill")
_GAPS = "gaps"
_NOTES = {
    "estimated": "Costs are estimated: times come from a roofline, and workspaces count as zero, so leave some room.",
    "partly estimated": "Some operators could not be measured, and their workspaces are extrapolated: leave some room.",
    BUSY: "Other work had the cores, so times were estimated from runs on one thread.",
}


@dataclass(frozen=True)
class Answer:
    batch_size: int | None
    """None if no batch fits. The other fields are then for the lowest peak found at the smallest batch."""
    slowdown: float
    """The predicted time of a step over eager's at the same batch."""
    time_s: float
    peak_bytes: int
    parts_bytes: dict[str, int]
    """They add up to `peak_bytes`."""
    costs: str
    timed_out: bool
    """The search was cut short, so a larger batch may fit."""
    seq_len: int | None = None
    """The longest that fits, if that is what was grown."""
    tiled_operators: int = 0
    home_bytes: int = 0
    """State that stays away between steps."""


@dataclass(frozen=True, repr=False)
class Fit:
    """Each lever includes those before it. All figures are simulated."""

    model: str
    case: dict[str, Any]
    budget_bytes: int
    max_slowdown: float
    eager: Answer
    reorder: Answer
    recompute: Answer
    spill: Answer
    tile: Answer | None = None
    """It comes after `reorder`, and before `recompute`."""
    exact: bool = True
    seq_len: int | None = None
    """That of each sample, if the model has one and the batch is what was grown."""

    def __repr__(self) -> str:
        answers = {name: answer for name in _LEVERS if (answer := getattr(self, name))}
        found = answers.values()
        parts = [part for part in self.eager.parts_bytes if any(answer.parts_bytes[part] for answer in found)]
        words = ("longest sequence", "shortest sequence", "longer sequence")
        grown, least, more = words if "batch_size" in self.case else ("largest batch", "smallest batch", "larger batch")
        rows = [
            ("", *answers),
            (grown, *(f"{answer.seq_len or answer.batch_size:,}" if answer.batch_size else "none" for answer in found)),
            ("slowdown", *(f"{answer.slowdown:.2f}x" for answer in found)),
            ("step time", *(format_time(answer.time_s) for answer in found)),
            ("peak", *(format_bytes(answer.peak_bytes) for answer in found)),
            *((f"  {_words(part)}", *(format_bytes(a.parts_bytes[part]) for a in found)) for part in parts),
        ]
        if any(answer.home_bytes for answer in found):
            rows.append(("state at home", *(format_bytes(answer.home_bytes) for answer in found)))
        bases = sorted({answer.costs for answer in found})
        notes = [f"Each lever includes those to its left, and may take up to {self.max_slowdown:g} times eager's time."]
        if self.eager.batch_size is None:
            notes.append(f"Where nothing fits, the figures are for the {least}.")
        notes += [_NOTES[basis] for basis in bases if basis in _NOTES]
        if any(answer.tiled_operators for answer in found) and self.exact:
            notes.append(
                "Exact tiles are assumed to keep the bits. A run tests that, and may need more if they do not."
            )
        if late := [name for name, answer in answers.items() if answer.timed_out]:
            notes.append(f"Time ran out for {' and '.join(late)}: a longer --timeout may find a {more}.")
        length = f", sequences of {self.seq_len:,}" if self.seq_len else ""
        ranks = f", sharded over {self.case['ranks']} ranks" if self.case.get("shard") else ""
        what = f"{self.model}, {self.case['mode']}{length}{ranks}, within {format_bytes(self.budget_bytes)}"
        title = f"{what}; simulated, costs {' or '.join(bases)}"
        return "\n".join([title, *aligned(rows), *notes])


def summarise(spec: ModelSpec, case: Case, grown: str, request: PlanRequest, attempts: dict[str, Attempt]) -> Fit:
    budget_bytes = request.budget.size_bytes or 0
    answers = {name: _answer(each, budget_bytes) for name, each in attempts.items()}
    if grown == "seq_len":
        answers = {
            name: replace(each, batch_size=each.batch_size and spec.batch_size(case), seq_len=each.batch_size)
            for name, each in answers.items()
        }
    exact = all(tiling.exact for each in attempts.values() if (tiling := each.batch.graph.tiling))
    seq_len = None if grown == "seq_len" else sequence_length(spec, case)
    settings = {name: value for name, value in asdict(case).items() if name != grown}
    return Fit(spec.name, settings, budget_bytes, request.slowdown, **answers, exact=exact, seq_len=seq_len)


def _answer(attempt: Attempt, budget_bytes: int) -> Answer:
    graph, costs, plan = attempt.batch.graph, attempt.batch.costs, attempt.plan
    live_bytes = (plan_timeline(graph, costs, plan) if plan else eager_timeline(graph, costs)).live_bytes
    at_peak = live_bytes[:, live_bytes.sum(axis=0).argmax()].tolist()
    parts = {kind.replace(" ", "_"): size_bytes for kind, size_bytes in zip(KINDS, at_peak, strict=True)}
    parts[_GAPS] = plan.promise_bytes - plan.peak_bytes if plan else 0
    timed_out = bool(plan and plan.cut_short)
    batch_size = attempt.batch.size if attempt.peak_bytes <= budget_bytes else None
    time_s = attempt.slowdown / attempt.batch.tiling_slowdown * costs.total_s
    tiled = sum(len(cut.operators) for cut in graph.tiling.cuts) if graph.tiling else 0
    figures = attempt.slowdown, time_s, attempt.peak_bytes, parts, costs.basis, timed_out
    return Answer(batch_size, *figures, None, tiled, graph.home_bytes)


def _words(part: str) -> str:
    return "the arena's gaps" if part == _GAPS else part.replace("_", " ")
