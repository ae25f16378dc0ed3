"""`lowtide.optimize`: a step that follows its Python at every call, and plans each path that it takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lowtide.capture.state import ModulesAndOptimizers
from lowtide.core import interrupts
from lowtide.core.describe import Summary
from lowtide.planning.options import parse_options
from lowtide.planning.planner import Planner
from lowtide.runtime.runner import Runner


def optimize(
    fn: Callable[..., Any],
    *state: nn.Module | Optimizer,
    budget: float | str | None = None,
    spill: bool | None = None,
    timeout: float = 30,
    exact: bool = True,
    static: bool = False,
) -> "PlannedStep":
    """Wrap a step so that it computes the same bits in less memory. Its Python runs once at every call.

    Args:
        fn: the step. A module alone is planned for inference, with gradients off.
        state: every module and optimizer that `fn` touches, in any order.
        budget: bytes (`6e9`, `"6GiB"`), a share of eager's peak (`"50%"`), `"min"` for the lowest peak within twice
            eager's time, `"auto"` for what the device has, or None for the lowest peak that costs no extra work.
        spill: also allow moving tensors to disk, or from a GPU to the host, within a step. If it is left out, only
            `"auto"` does so, where nothing else fits.
        timeout: seconds for the solvers.
        exact: False allows what rounds differently from eager: sums over tiles, and fused kernels from Inductor.
        static: you vouch that `fn` does the same work whenever its tensors' layouts and its plain arguments are the
            same. Its Python then runs only until a plan exists, and it may not read a tensor's value. On a GPU the
            plan is replayed as CUDA graphs where it can be.

    After `BudgetError` or `CaptureError` the state is as it was before the call, or the message says what had been
    applied. With a DistributedDataParallel model among the state, every rank raises.
    """
    if not callable(fn):
        raise TypeError(f"the first argument must be the step function or a module, not {type(fn).__name__}")
    for item in state:
        if not isinstance(item, nn.Module | Optimizer):
            raise TypeError(f"state must be modules and optimizers, not {type(item).__name__}; options go by keyword")
    options = parse_options(budget, spill, timeout, exact, static)
    if isinstance(fn, nn.Module):
        state = (fn, *state)
        fn = fn if any(isinstance(item, Optimizer) for item in state) else partial(inference, fn)
    return PlannedStep(fn, state, Planner(options))


def inference(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return interrupts.allowed(model, *args, **kwargs)


class PlannedStep:
    """Call it as you would call the function."""

    def __init__(self, function: Callable[..., Any], state: ModulesAndOptimizers, planner: Planner) -> None:
        self._function, self._planner, self._runner = function, planner, Runner(state, planner)

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy starts with no plans, since each is bound to this step's own tensors."""
        return self._function, self._runner.state, self._planner.given

    def __setstate__(self, settings: tuple[Any, ...]) -> None:
        function, state, options = settings
        PlannedStep.__init__(self, function, state, Planner(options))

    @property
    def plan(self) -> Summary | None:
        """The plan of the latest call, or of its largest segment; None before the first."""
        return self._runner.plan

    @property
    def solves(self) -> int:
        """One for the first plan, and one for each later search, whether it ran or its plan came from disk."""
        return self._planner.solves

    def listing(self) -> str:
        """The instructions of the plan in `plan`, one on each line."""
        return self._runner.listing()

    def __str__(self) -> str:
        """The run so far, and where its time has gone."""
        return str(self._runner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._runner.call(self._function, args, kwargs)
