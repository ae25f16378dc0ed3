"""`lowtide.optimize`: a step that plans itself on first use, and keeps one plan for each signature."""

import collections
import gc
import math
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lowtide.capture import reducer
from lowtide.capture.builder import Unsupported
from lowtide.capture.recorder import is_recording
from lowtide.capture.step import State
from lowtide.core.budget import Budget, parse_budget
from lowtide.core.describe import Summary
from lowtide.core.errors import CaptureError, InputError
from lowtide.device.arena import trim_heap
from lowtide.runtime.peers import Alone, peers_of
from lowtide.runtime.prepare import Preparer
from lowtide.runtime.program import Program
from lowtide.runtime.signature import Call, Mismatch

MAX_PLANS = 16
_RECENT_CALLS, _TOO_MANY_CAPTURES = 10, 5
_WORTH_COLLECTING_BYTES = 64 * 2**20
_ALONE = Alone()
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
) -> "PlannedStep":
    """Wrap a step so that it computes the same bits in less memory. The first call captures, profiles and plans.

    Args:
        fn: the step. A module alone is planned for inference, with gradients off.
        state: every module and optimizer that `fn` touches, in any order.
        budget: bytes (`6e9`, `"6GiB"`), a share of eager's peak (`"50%"`), `"min"` for the lowest peak within twice
            eager's time, or None for the lowest peak that costs no extra work.
        spill: also allow moving tensors to disk, or from a GPU to the host, within a step.
        timeout: seconds for the solvers.

    A call raises `BudgetError` or `CaptureError` before any state has changed. With a DistributedDataParallel model
    among the state, it does so on every rank.
    """
    if not callable(fn):
        raise TypeError(f"the first argument must be the step function or a module, not {type(fn).__name__}")
    for item in state:
        if not isinstance(item, nn.Module | Optimizer):
            raise TypeError(f"state must be modules and optimizers, not {type(item).__name__}; options go by keyword")
    if not isinstance(spill, bool):
        raise InputError(f"spill is {spill!r}; it must be True or False")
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
    return PlannedStep(fn, list({id(item): item for item in state}.values()), parse_budget(budget), spill, timeout)


def inference(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return model(*args, **kwargs)


class PlannedStep:
    """Call it as you would call the function."""

    def __init__(
        self, function: Callable[..., Any], state: State, budget: Budget, spill: bool, timeout_s: float
    ) -> None:
        self._settings = function, state, budget, spill, timeout_s
        self._function, self._preparer = function, Preparer(function, state, budget, spill, timeout_s)
        self._optimizers = [item for item in state if isinstance(item, Optimizer)]
        self._replicas = reducer.replicas_in(state)
        if self._optimizers:  # it will train, so DDP's own buckets need not be there when the first call begins
            self._drop_reducers()
        self._programs: list[Program] = []  # the latest first
        self._causes: collections.deque[str] = collections.deque(maxlen=_RECENT_CALLS)
        self._captures = 0
        self._warned = False

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy starts with no plans, since each is bound to this step's own tensors."""
        return self._settings

    def __setstate__(self, settings: tuple[Any, ...]) -> None:
        PlannedStep.__init__(self, *settings)

    @property
    def plan(self) -> Summary | None:
        """The plan of the latest call; None before the first."""
        return self._programs[0].summary if self._programs else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_recording():  # inside another planned step, whose plan covers this one's work
            return self._function(*args, **kwargs)
        if self._replicas:
            program, call, tensors = self._agreed(args, kwargs)
        else:
            program, call, tensors = self._bound(args, kwargs, _ALONE)
        return program(call, tensors)

    def _agreed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, Call, list[torch.Tensor]]:
        peers = peers_of(self._replicas[0].process_group)
        # After a refusal only some ranks may have dropped theirs, and plain DDP needs them all to be equally new.
        with peers.sharing_refusals(self._drop_reducers):
            program, call, tensors = self._bound(args, kwargs, peers)
            program.drop_reducers()
            if program.collectives:
                peers.agree(program.collectives)
        return program, call, tensors

    def _drop_reducers(self) -> None:
        for ddp in self._replicas:
            reducer.drop(ddp)

    def _bound(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], peers: Alone
    ) -> tuple[Program, Call, list[torch.Tensor]]:
        try:
            call = Call(args, kwargs)
        except Unsupported as why:
            raise CaptureError(f"an argument cannot be planned: {why}.") from None
        cause = ""
        for program in self._programs:
            try:
                tensors = program.signature.bind(call)
            except Mismatch as mismatch:
                cause = cause or str(mismatch)
            else:
                self._causes.append("")
                break
        else:
            self._note_capture(cause)
            program = Program(*self._preparer.prepare(args, kwargs, peers), call, self._optimizers)
            if program.summary.peak_bytes > _WORTH_COLLECTING_BYTES:
                gc.collect()
            trim_heap()  # what planning has freed must not stay resident beside the arena
            try:
                tensors = program.signature.bind(call)
            except Mismatch as what:
                raise CaptureError(
                    f"{what} changed while the step was planned. Keep it out of the step's reach"
                ) from None
            if not self._programs and (native := program.device.arena()):
                weakref.finalize(self, native.release)
        self._programs = [program, *(other for other in self._programs if other is not program)][:MAX_PLANS]
        return program, call, tensors

    def _note_capture(self, cause: str) -> None:
        self._causes.append(cause)
        self._captures += 1
        recent = collections.Counter(filter(None, self._causes))
        if recent and not self._warned and (recent.total() >= _TOO_MANY_CAPTURES or self._captures > 2 * MAX_PLANS):
            self._warned = True
            warnings.warn(
                f"lowtide keeps planning this step again, because {recent.most_common(1)[0][0]} varies. Pad inputs "
                "to a few fixed shapes, pass a changing number as a tensor, and keep counters and schedulers outside "
                "the step.",
                stacklevel=5 if self._replicas else 4,
            )
