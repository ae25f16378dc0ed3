"""Says at the first step whether the longest sequences of a run will fit."""

import logging
import sys
import warnings
from collections.abc import Mapping, Sized
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lowtide.capture.segment import Segment
from lowtide.core.budget import format_bytes
from lowtide.core.errors import InputError
from lowtide.core.graph import Homes
from lowtide.core.progress import working
from lowtide.planning.graphs import whole_graph, with_overhead
from lowtide.planning.lengths import longest_sequence, without_new_gradients
from lowtide.planning.planner import Planner
from lowtide.planning.residents import choices_for, residents_of
from lowtide.runtime.program import Program

_LOG = logging.getLogger("lowtide")
_TOKENS = "input_ids"
_MOST_ROWS, _MOST_TOKENS = 5_000_000, 2**22


class Lengths(NamedTuple):
    """What is known of a run's sequences at its first batch."""

    batch: object
    dataset: object
    max_length: object
    accumulates: bool


def longest_in(dataset: Any) -> int | None:
    """None unless it is cheap to scan: a list of tokenized rows, or a table of them. No user's code is run."""
    if not isinstance(dataset, list | tuple | getattr(sys.modules.get("datasets"), "Dataset", list)):
        return None
    if len(dataset) > _MOST_ROWS:
        return None
    if isinstance(dataset, list | tuple):
        rows = (row.get(_TOKENS) for row in dataset if isinstance(row, Mapping))
        return max((len(row) for row in rows if isinstance(row, Sized)), default=None)
    if _TOKENS not in dataset.column_names or dataset.format["type"] == "custom":
        return None
    from pyarrow import compute

    column = dataset.data.column(_TOKENS)
    if not hasattr(column.type, "value_type"):
        return None
    lengths, chosen = compute.list_value_length(column), dataset._indices
    return compute.max(lengths if chosen is None else lengths.take(chosen.column(0))).as_py()


class LengthForecast:
    def __init__(self, planner: Planner, lengths: Lengths) -> None:
        tokens = lengths.batch.get(_TOKENS) if isinstance(lengths.batch, Mapping) else None
        self._shape = tokens.shape if isinstance(tokens, torch.Tensor) and tokens.dim() == 2 else None
        self._planner, self._accumulates, self._fitting = planner, lengths.accumulates, list[int]()
        self._has_mask = isinstance(lengths.batch, Mapping) and "attention_mask" in lengths.batch
        scanned = longest_in(lengths.dataset) if self._shape else None
        limit = lengths.max_length if isinstance(lengths.max_length, int) else None
        self._longest = min(filter(None, (scanned, limit)), default=0)
        self._source = "the dataset has" if self._longest == scanned else "max_length allows"

    def observe(self, segment: Segment, program: Program) -> None:
        budget_bytes = self._planner.budget.size_bytes
        if not self._shape or not budget_bytes or min(self._shape) < 1 or self._shape[1] < 2:
            return
        rows, length = self._shape
        most = _MOST_TOKENS if _LOG.isEnabledFor(logging.INFO) else self._longest
        state_bytes = program.promise_bytes - program.trial_bytes + program.output_bytes * self._accumulates
        if most <= length or state_bytes + program.eager_work_bytes * (most / length) ** 2 <= budget_bytes:
            return
        with working("finding the longest sequence that fits"), suppress(InputError):
            graph, links = whole_graph(segment, "", trains=True)
            graph, gradient_bytes, options = with_overhead(graph), 0, self._planner.options
            choices = choices_for(graph, residents_of(segment, graph, links))
            away = choices.possible if options.spill or options.may_spill else tuple(choices.taken)
            graph = replace(graph, homes=Homes(away))
            if self._accumulates:
                graph, gradient_bytes = without_new_gradients(graph)
            terms = options, gradient_bytes, self._has_mask and rows > 1
            self._fitting.append(longest_sequence(graph, rows, length, most, *terms))

    def report(self) -> None:
        if not self._fitting or not self._shape:
            return
        fitting, budget = min(self._fitting), format_bytes(self._planner.limit_bytes)
        found = (
            f"{budget} holds sequences of up to about {fitting:,} tokens, in batches of {self._shape[0]} (estimated)"
        )
        if fitting >= self._longest:
            _LOG.info("The budget of %s", found)
            return
        warnings.warn(
            f"lowtide: the budget of {found}, but {self._source} {self._longest:,}. A longer batch may be refused in "
            "mid-run. Raise the budget, cut the sequences, or use a smaller batch with more accumulation.",
            stacklevel=1,
        )
