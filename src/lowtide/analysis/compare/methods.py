"""Each method's version of a workload's step."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from lowtide.analysis.compare import private
from lowtide.analysis.compare.checkpointing import checkpoint_blocks, update_in_backward
from lowtide.analysis.compare.chunking import chunk_loss
from lowtide.analysis.compare.records import Method
from lowtide.core.budget import format_bytes
from lowtide.zoo.build import Workload, build
from lowtide.zoo.spec import Case, ModelSpec

_TOY_ROWS, _TOY_WIDTH = 4096, 32
"""Large enough that `exact=False` fuses the toy's norm, and so loads Inductor."""
_TOY = ModelSpec("a toy", factory=f"{__name__}:Toy", inputs=(("batch", _TOY_WIDTH),))


@dataclass(frozen=True)
class Wrapped:
    step: Callable[..., Any]
    figures: Callable[[], dict[str, Any]] = dict
    """Fields of its row that only this method has, once it has run."""


def wrap(method: Method, work: Workload) -> Wrapped:
    make: dict[str, Callable[..., Wrapped]] = {
        "checkpoint": _checkpointed,
        "chunked": _chunked,
        "compile": _compiled,
        "lowtide": _planned,
    }
    return Wrapped(work.step) if method.kind == "eager" else make[method.kind](work, **method.options)


def _checkpointed(work: Workload) -> Wrapped:
    model, optimizer = work.state
    assert isinstance(model, nn.Module) and isinstance(optimizer, torch.optim.Optimizer)
    blocks = ", ".join(f"{count} x {kind}" for kind, count in checkpoint_blocks(model).most_common())
    note = f"Checkpoints {blocks}." if blocks else "Found no blocks to checkpoint; only the optimizer is in backward."
    if work.clips:
        note = f"Checkpoints {blocks or 'no blocks'}. Clipping needs all gradients, so the update follows backward."
    else:
        update_in_backward(optimizer)
    return Wrapped(work.step, lambda: {"note": note})


def _chunked(work: Workload) -> Wrapped:
    chunk_loss(work.state[0], work.kwargs)
    return _checkpointed(work)


def _compiled(work: Workload, backend: str, dynamic: bool, activation_memory_budget: float | None) -> Wrapped:
    """The model is compiled, with its own loss if it has one. The optimizer is not, as is usual."""
    private.reset_compiler(activation_memory_budget)
    model: Any = work.state[0]
    model.forward = torch.compile(model.forward, backend=backend, dynamic=dynamic)

    def figures() -> dict[str, Any]:
        graphs, breaks = private.graphs_and_breaks()
        return {"graphs": graphs, "graph_breaks": breaks, "note": f"Graphs: {graphs}. Graph breaks: {breaks}."}

    return Wrapped(work.step, figures)


def _planned(work: Workload, **options: Any) -> Wrapped:
    from lowtide.compiled import clock_s
    from lowtide.runtime.step import optimize  # the other methods do without numba

    step, before_s = optimize(work.step, *work.state, **options), time.monotonic() - clock_s()

    def figures() -> dict[str, Any]:
        assert step.plan is not None
        promised_bytes = step.plan.arena_peak_bytes or step.plan.peak_bytes
        note = f"Its plan promises {format_bytes(promised_bytes)} of tensors."
        if (solvers_s := time.monotonic() - clock_s() - before_s) > 1:
            note += (
                f" Its first call took {solvers_s:.0f} s to compile solvers, as happens once on a machine: run again."
            )
        return {"promised_peak_bytes": promised_bytes, "note": note}

    return Wrapped(step, figures)


class Toy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = _TOY_WIDTH
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(3)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            hidden = hidden + block(hidden * (hidden.square().mean(-1, keepdim=True) + 1).rsqrt())
        return hidden


def rehearse(method: Method, case: Case) -> None:
    """Run the method on a toy, so that what it loads once in a process is not charged to the model."""
    if method.kind == "chunked":
        method = replace(method, kind="checkpoint")
    if method.kind == "lowtide":
        budget = method.options.get("budget") and "min"
        method = replace(method, options={**method.options, "budget": budget, "timeout": 1})
    with suppress(Exception):  # the model's own run gives the cause
        work = build(_TOY, replace(case, batch_size=_TOY_ROWS, seq_len=None))
        wrap(method, work).step(*work.args)
