"""What the frameworks have in common: one planner for a trainer's life, and another for its evaluation."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from lowtide.capture.state import Declared, ModulesAndOptimizers
from lowtide.core.describe import Summary
from lowtide.core.errors import CaptureError
from lowtide.integrations.evaluation import Evaluation
from lowtide.integrations.forecast import LengthForecast, Lengths
from lowtide.integrations.generation import Generation, release_memory
from lowtide.planning.options import Options
from lowtide.planning.planner import Planner
from lowtide.runtime.execution import CallTerms
from lowtide.runtime.runner import Runner

_LOG = logging.getLogger("lowtide")


class Attachment:
    """What `lowtide.attach` returns."""

    def __init__(self, options: Options) -> None:
        self._planner = Planner(replace(options, static=False, trains=True))
        self._runner: Runner | None = None
        self._evaluation, self._generation = Evaluation(self._planner), Generation()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as a spawned rank gets, starts with no plans."""
        return Attachment, (self._planner.given,)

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
        return "\n".join(filter(None, (str(self._runner or self._planner), str(self._evaluation))))


def present_runner(attachment: Attachment) -> Runner | None:
    return attachment._runner


def runner_for(attachment: Attachment, state: ModulesAndOptimizers) -> Runner:
    """A trainer makes its optimizer and wraps its model only when training starts, and may do so again."""
    runner = attachment._runner
    return runner if runner and runner.is_for(state) else _new_runner(attachment, state)


def train_batch(attachment: Attachment, call: Callable[[CallTerms], Any], terms: CallTerms, lengths: Lengths) -> Any:
    """`call` runs it, with the present runner. The first batch shows how long the others may be."""
    if attachment._runner and attachment._runner.latest:
        return call(terms)
    forecast = LengthForecast(attachment._planner, lengths)
    result = call(replace(terms, observer=forecast.observe))
    forecast.report()
    return result


def _new_runner(attachment: Attachment, state: ModulesAndOptimizers) -> Runner:
    modules = [part for item in state if isinstance(item, nn.Module) for part in item.modules()]
    refuse_any({"a model from torch.compile": any(map(_is_compiled, modules))})
    attachment._runner = Runner(state, attachment._planner)
    if any(map(_checkpoints, modules)):
        _LOG.warning(
            "lowtide: the model has its own activation checkpointing turned on. That works, but turning it off is "
            "faster, since lowtide then recomputes only what the budget needs. In a Trainer's arguments, set "
            "activation_checkpointing=False, or gradient_checkpointing=False in older versions."
        )
    return attachment._runner


def evaluate_batch(
    attachment: Attachment, state: ModulesAndOptimizers, function: Callable[..., Any], *args: Any
) -> Any:
    return attachment._evaluation.call(state, function, args)


def loop(attachment: Attachment, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Around all of training, or of one evaluation. What comes next gets the memory that the plans have held."""

    def limits() -> tuple[int | None, Declared]:
        runner = attachment._runner or attachment._evaluation.runner
        return attachment._planner.budget_bytes or attachment._evaluation.budget_bytes, Declared(
            runner.state if runner else ()
        )

    try:
        release_memory()
        with attachment._generation.unplanned(limits):
            return real(*args, **kwargs)
    finally:
        release_memory()


def refuse_any(features: dict[str, object]) -> None:
    """Raise for the first of these that is in use."""
    if used := next((name for name, present in features.items() if present), None):
        way = "" if "compile" in used else ", and train on one device, or with one process for each under DDP or FSDP2"
        raise CaptureError(f"{used} cannot be planned. Turn it off{way}")


def _is_compiled(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule" or getattr(module, "_compiled_call_impl", None) is not None


def _checkpoints(module: nn.Module) -> bool:
    flags = ("gradient_checkpointing", "activation_checkpointing")
    return type(module).__name__ == "CheckpointWrapper" or any(vars(module).get(flag) is True for flag in flags)
