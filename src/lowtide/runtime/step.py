"""`lowtide.optimize`: a step that follows its Python at every call, and plans each path that it takes."""

import math
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from lowtide.capture import patches
from lowtide.capture.interrupts import interrupts_deferred
from lowtide.capture.segment import Purpose
from lowtide.capture.state import ModulesAndOptimizers
from lowtide.core.budget import Budget, parse_budget
from lowtide.core.describe import Summary
from lowtide.core.errors import CaptureError, InputError
from lowtide.distributed import reducer
from lowtide.distributed.agreement import Agreement, agreement_in
from lowtide.planning.planner import Planner
from lowtide.runtime.execution import Execution
from lowtide.runtime.program import Program
from lowtide.runtime.programs import MAX_PROGRAMS, Programs
from lowtide.runtime.replay import Arguments, Replay, modes

_TOO_MANY_SOLVES = 12
_SHARDED = {
    "DataParallel": "DataParallel",
    "FullyShardedDataParallel": "FSDP (FullyShardedDataParallel)",
    "FSDPModule": "FSDP (fully_shard)",
    "DTensor": "tensor parallelism (DTensor)",
}


def optimize(
    fn: Callable[..., Any],
    *state: nn.Module | Optimizer,
    budget: float | str | None = None,
    spill: bool = False,
    timeout: float = 30,
    exact: bool = True,
    static: bool = False,
) -> "PlannedStep":
    """Wrap a step so that it computes the same bits in less memory. Its Python runs once at every call.

    Args:
        fn: the step. A module alone is planned for inference, with gradients off.
        state: every module and optimizer that `fn` touches, in any order.
        budget: bytes (`6e9`, `"6GiB"`), a share of eager's peak (`"50%"`), `"min"` for the lowest peak within twice
            eager's time, or None for the lowest peak that costs no extra work.
        spill: also allow moving tensors to disk, or from a GPU to the host, within a step.
        timeout: seconds for the solvers.
        exact: False would allow rewrites that round differently. There are none yet, so results are eager's either way.
        static: you vouch that `fn` does the same work whenever its tensors' layouts and its plain arguments are the
            same. Its Python then runs only until a plan exists, and it may not read a tensor's value.

    After `BudgetError` or `CaptureError` the state is as it was before the call, or the message says what had been
    applied. With a DistributedDataParallel model among the state, every rank raises.
    """
    if not callable(fn):
        raise TypeError(f"the first argument must be the step function or a module, not {type(fn).__name__}")
    for item in state:
        if not isinstance(item, nn.Module | Optimizer):
            raise TypeError(f"state must be modules and optimizers, not {type(item).__name__}; options go by keyword")
    for name, flag in (("spill", spill), ("exact", exact), ("static", static)):
        if not isinstance(flag, bool):
            raise InputError(f"{name} is {flag!r}; it must be True or False")
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 <= timeout < math.inf:
        raise InputError(f"timeout is {timeout!r}; it must be a number of seconds")
    if isinstance(fn, nn.Module):
        state = (fn, *state)
        fn = fn if any(isinstance(item, Optimizer) for item in state) else partial(inference, fn)
    modules = [item for item in state if isinstance(item, nn.Module)]
    parts = (part for module in modules for part in (*module.modules(), *module.parameters()))
    kinds = {kind.__name__ for each in set(map(type, parts)) for kind in each.__mro__}
    if sharded := next((name for kind, name in _SHARDED.items() if kind in kinds), None):
        raise CaptureError(
            f"{sharded} cannot be planned. Pass a whole model on one device, alone or in DistributedDataParallel"
        )
    return PlannedStep(
        fn, list({id(item): item for item in state}.values()), parse_budget(budget), spill, timeout, static
    )


def inference(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return model(*args, **kwargs)


class PlannedStep:
    """Call it as you would call the function."""

    def __init__(
        self,
        function: Callable[..., Any],
        state: ModulesAndOptimizers,
        budget: Budget,
        spill: bool,
        timeout_s: float,
        static: bool = False,
        planner: Planner | None = None,
    ) -> None:
        self._settings = function, state, budget, spill, timeout_s, static
        self._function, self._state, self._static = function, state, static
        self._planner = planner or Planner(budget, spill, timeout_s)
        self._programs: Programs | None = None
        self._replays: dict[Hashable, Replay] = {}
        self._latest: Program | None = None
        self._summary: Callable[[], Summary] | None = None
        self._lock = threading.RLock()
        self._warned = False
        self._replicas = reducer.replicas_in(state)
        # It will train, so DDP's own buckets need not be there when the first call begins.
        if any(isinstance(item, Optimizer) for item in state) and all(
            d.process_group.size() < 3 for d in self._replicas
        ):
            self._drop_reducers()

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy starts with no plans, since each is bound to this step's own tensors."""
        return self._settings

    def __setstate__(self, settings: tuple[Any, ...]) -> None:
        PlannedStep.__init__(self, *settings)

    @property
    def plan(self) -> Summary | None:
        """The plan of the latest call, or of its largest segment; None before the first."""
        return self._summary() if self._summary else None

    @property
    def solves(self) -> int:
        """How many times this step has needed a new schedule, whether the solvers made it or it came from disk."""
        return self._planner.solves

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if patches.current():  # inside another planned step, whose plan covers this one's work
            return self._function(*args, **kwargs)
        agreement = agreement_in(self._replicas[0].process_group) if self._replicas else Agreement()
        # After a refusal only some ranks may have dropped theirs, and plain DDP needs them all to be equally new.
        with self._lock, agreement.sharing_refusals(self._drop_reducers):
            self._programs = self._programs or Programs()
            if self._programs.trim():
                self._replays.clear()
            name, purpose = getattr(self._function, "__name__", ""), Purpose.REPLAY if self._static else Purpose.RUN
            execution = Execution(self._state, self._programs, self._planner, name, purpose, agreement)
            try:
                if self._static:
                    return self._replayed(execution, args, kwargs)
                return execution.call(self._function, args, kwargs)
            finally:
                self._note_plans(execution.ran)

    def _replayed(self, execution: Execution, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer_modes = modes()
        with execution.follower.own_work():
            arguments = Arguments(execution, args, kwargs)
        syncs = [(ddp.require_backward_grad_sync, ddp.require_forward_param_sync) for ddp in self._replicas]
        key, settled = (arguments.key, outer_modes, *syncs), all(map(reducer.has_settled, self._replicas))
        if settled and (replay := self._replays.get(key)) and replay.suits(execution.declared):
            with interrupts_deferred(), execution.undone_on_failure(), execution.follower.own_work():
                return replay(execution, arguments)

        def keep(program: Program, result: Any) -> None:
            if settled and Replay.is_possible(execution):
                self._replays[key] = Replay(execution, arguments, program, result, self._replicas)
                if len(self._replays) > MAX_PROGRAMS:
                    del self._replays[next(iter(self._replays))]

        arguments.let_go()
        return execution.call(self._function, args, kwargs, keep)

    def _drop_reducers(self) -> None:
        for ddp in self._replicas:
            reducer.drop(ddp)

    def _note_plans(self, ran: list[tuple[Program, np.ndarray]]) -> None:
        if ran:
            program, sizes_bytes = max(ran, key=lambda each: each[0].promise_bytes)
            if not self._latest and program.arena:
                weakref.finalize(self, program.arena.release)
            self._latest = program
            self._summary = cache(partial(program.summary, sizes_bytes, self._planner.budget_bytes))
        if self.solves >= _TOO_MANY_SOLVES and not self._warned:
            self._warned = True
            warnings.warn(
                f"lowtide has planned this step {self.solves} times, because its operators keep changing. "
                "Use a mask or torch.where in place of a branch or a loop that depends on values.",
                stacklevel=3,
            )
