"""What the frameworks have in common: one planner for a trainer's life, and methods that are wrapped in place."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from lowtide.capture.state import ModulesAndOptimizers
from lowtide.core.describe import Summary
from lowtide.core.errors import CaptureError
from lowtide.planning.options import Options
from lowtide.planning.planner import Planner
from lowtide.runtime.runner import Runner

_LOG = logging.getLogger("lowtide")


class Attachment:
    """What `lowtide.attach` returns."""

    def __init__(self, options: Options) -> None:
        self._planner = Planner(replace(options, static=False, trains=True))
        self._runner: Runner | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as a spawned rank gets, starts with no plans."""
        return Attachment, (self._planner.options,)

    @property
    def plan(self) -> Summary | None:
        """The plan of the latest training step, or of its part with the highest peak; None before the first."""
        return self._runner.plan if self._runner else None

    @property
    def solves(self) -> int:
        """One for the first plan, and one for each later search, whether it ran or its plan came from disk."""
        return self._planner.solves

    def __str__(self) -> str:
        """The run so far, and where its time has gone."""
        return str(self._planner)


def runner_for(attachment: Attachment, state: ModulesAndOptimizers) -> Runner:
    """A trainer makes its optimizer and wraps its model only when training starts, and may do so again."""
    runner = attachment._runner
    if runner is None or list(map(id, runner.state)) != list(dict.fromkeys(map(id, state))):
        modules = [part for item in state if isinstance(item, nn.Module) for part in item.modules()]
        refuse_any({"a model from torch.compile": any(map(_is_compiled, modules))})
        runner = attachment._runner = Runner(state, attachment._planner)
        if any(map(_checkpoints, modules)):
            _LOG.warning(
                "lowtide: the model has its own activation checkpointing turned on. That works, but turning it off is "
                "faster, since lowtide then recomputes only what the budget needs. In a Trainer's arguments, set "
                "activation_checkpointing=False, or gradient_checkpointing=False in older versions."
            )
    return runner


def unplanned(attachment: Attachment, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Evaluation, and whatever follows training, get the memory that the plans have held."""
    try:
        _release_memory(attachment)
        return real(*args, **kwargs)
    finally:
        _release_memory(attachment)


def _release_memory(attachment: Attachment) -> None:
    if attachment._runner:
        attachment._runner.release_memory()


def refuse_any(features: dict[str, object]) -> None:
    """Raise for the first of these that is in use."""
    if used := next((name for name, present in features.items() if present), None):
        way = "" if "compile" in used else ", and train on one device, or with one process for each under DDP"
        raise CaptureError(f"{used} cannot be planned. Turn it off{way}")


def _is_compiled(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule" or getattr(module, "_compiled_call_impl", None) is not None


def _checkpoints(module: nn.Module) -> bool:
    flags = ("gradient_checkpointing", "activation_checkpointing")
    return type(module).__name__ == "CheckpointWrapper" or any(vars(module).get(flag) is True for flag in flags)


class _Wrapper:
    """Unlike a closure, it can be pickled with its owner."""

    def __init__(self, owner: object, name: str, stand_in: Callable[..., Any], given: Sequence[Any]) -> None:
        own = vars(owner).get(name)
        self._own: Callable[..., Any] | None = own._own if isinstance(own, _Wrapper) else own
        self._owner, self.__name__, self._stand_in, self._given = owner, name, stand_in, given

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._own or getattr(type(self._owner), self.__name__).__get__(self._owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._stand_in(*self._given, self.__wrapped__, *args, **kwargs)


def wrap(owner: object, name: str, stand_in: Callable[..., Any], *given: Any) -> None:
    """From now on the method calls `stand_in(*given, the real method, ...)`. It replaces an earlier wrapper."""
    setattr(owner, name, _Wrapper(owner, name, stand_in, given))
