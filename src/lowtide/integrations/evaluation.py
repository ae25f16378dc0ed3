"""A trainer's evaluation and prediction, one batch at a time, within the budget of its training.

Following a step costs the host's time, and a forward alone often fits as it is. So once a plan has shown that eager has
ample room for a batch, such batches run in eager.
"""

import math
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from lowtide.capture import patches
from lowtide.capture.state import Declared, ModulesAndOptimizers
from lowtide.core.budget import Budget, format_bytes
from lowtide.core.errors import CaptureError
from lowtide.integrations.generation import release_memory
from lowtide.planning.evaluation import EvaluationPlanner
from lowtide.planning.planner import Planner
from lowtide.planning.store import keep_latest
from lowtide.runtime.execution import CallTerms
from lowtide.runtime.runner import Runner

_EAGER_ROOM = 1.5
"""Eager's allocator leaves gaps, and another batch may take another branch."""


class _Seen(NamedTuple):
    """The largest batch of its kind that was planned."""

    shapes: list[torch.Size]
    eager_bytes: int
    """Beside the state."""


class Evaluation:
    def __init__(self, training: Planner) -> None:
        self._training, self._planner = training, EvaluationPlanner(training.given)
        self.runner: Runner | None = None
        self._seen: dict[Hashable, _Seen] = {}
        self._training_bytes = self._state_bytes = self._eager_count = 0
        self._counted_at: int | None = None
        """The number of training's calls when the state was last counted."""
        self._is_followable, self._holds_memory = True, False

    @property
    def budget_bytes(self) -> int | None:
        return self._planner.own_budget_bytes

    def __str__(self) -> str:
        account = self._planner.account
        if not account.calls:
            return ""
        return (
            f"Evaluation: {account.calls:,} of {account.calls + self._eager_count:,} batches planned, in "
            f"{account.total_s:.2f} s; highest peak of any plan: {format_bytes(account.highest_promise_bytes)}"
        )

    def call(self, state: ModulesAndOptimizers, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """The first argument is the batch. Any other that is a flag may choose what is computed."""
        if patches.current() or not self._is_followable:
            return function(*args)
        runner, tensors = self._runner_for(state), _tensors_in(args[0])
        flags = [each for each in args[1:] if isinstance(each, bool)]
        kind = function.__name__, *flags, *[(each.dtype, each.dim()) for each in tensors or ()]
        if tensors and kind in self._seen and self._has_room(runner, self._seen[kind], tensors):
            if self._holds_memory:
                release_memory()
            self._eager_count, self._holds_memory = self._eager_count + 1, False
            return function(*args)
        needs_bytes, self._holds_memory = list[int](), True
        try:
            result = runner.call(
                function, args, {}, CallTerms(observer=lambda _, ran: needs_bytes.append(ran.eager_work_bytes))
            )
        except CaptureError as refusal:
            self._is_followable = False
            warnings.warn(f"lowtide: evaluation runs outside the budget from now on. {refusal}", stacklevel=1)
            release_memory()
            return function(*args)
        if tensors and (kind not in self._seen or sum(needs_bytes) > self._seen[kind].eager_bytes):
            keep_latest(self._seen, kind, _Seen([each.shape for each in tensors], sum(needs_bytes)))
        return result

    def _runner_for(self, state: ModulesAndOptimizers) -> Runner:
        limit_bytes = self._training.limit_bytes if self._training.budget != Budget() else 0
        if limit_bytes != self._training_bytes:
            if limit_bytes < (self.budget_bytes or 0):  # its plans may be too large now
                self.runner = None
            self._planner.keep_within(limit_bytes)
            self._training_bytes = limit_bytes
        if not (self.runner and self.runner.is_for(state)):
            self.runner, self._seen, self._counted_at = Runner(state, self._planner), {}, None
        return self.runner

    def _has_room(self, runner: Runner, seen: _Seen, tensors: list[torch.Tensor]) -> bool:
        """For eager. A batch that is larger is taken to need the square of its growth, as attention does."""
        if self._counted_at != self._training.account.calls and runner.latest:
            self._state_bytes = Declared(runner.state).size_bytes(runner.latest.device.place)
            self._state_bytes += runner.latest.device.overhead_bytes()
            self._counted_at = self._training.account.calls
        growth = max(
            math.prod(max(1, now / max(1, was)) for was, now in zip(shape, each.shape, strict=True))
            for shape, each in zip(seen.shapes, tensors, strict=True)
        )
        limit_bytes = self.budget_bytes or self._training.limit_bytes
        return self._state_bytes + _EAGER_ROOM * seen.eager_bytes * growth**2 <= limit_bytes


def _tensors_in(batch: object) -> list[torch.Tensor] | None:
    """None if it has anything else, such as text, whose size may decide how much work it is."""
    if isinstance(batch, torch.Tensor):
        return None if batch.is_nested or batch.layout is not torch.strided else [batch]
    if batch is None or isinstance(batch, int | float):
        return []
    if not isinstance(batch, Mapping | list | tuple):
        return None
    parts = list(map(_tensors_in, batch.values() if isinstance(batch, Mapping) else batch))
    return None if any(part is None for part in parts) else [each for part in parts for each in part or ()]
