"""A checked plan, bound to the Python objects around its step: the unit that is cached and called."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from lowtide.capture import reducer, trees
from lowtide.capture.calls import Layout, View, start_bytes_of
from lowtide.capture.optimizers import StateSlot
from lowtide.capture.scalars import Deferred
from lowtide.capture.step import Argument, Attached, Recording, Template
from lowtide.core.check import check
from lowtide.core.costs import Costs
from lowtide.core.describe import describe
from lowtide.core.errors import CaptureError
from lowtide.core.graph import Role
from lowtide.core.plan import Action, Plan
from lowtide.device.find import require_device
from lowtide.runtime.codegen import generate, view_of
from lowtide.runtime.run import Run
from lowtide.runtime.signature import Call, Signature

RESTORED_BUFFER_BYTES = 2**16
"""A buffer up to this size, such as a running mean, is put back if the step fails before its first update."""


class Program:
    def __init__(
        self, recording: Recording, costs: Costs, plan: Plan, call: Call, optimizers: Sequence[Optimizer]
    ) -> None:
        graph = recording.graph
        check(graph, plan, costs)
        moved = {graph.values[step.index] for step in plan.instructions if step.action is Action.SPILL}
        self.summary = describe(graph, costs, plan)
        self.signature = Signature(recording, call, optimizers, {v for v in graph.initial if graph.values[v] in moved})
        self.device = require_device(graph.device)
        self._arena = self.device.arena() if plan.arena_peak_bytes is not None else None
        self._code = generate(recording, costs, plan, self.device, self._arena)
        meanings = "".join(collective.meaning for collective in recording.collectives.values())
        self.collectives = meanings and hashlib.sha256(meanings.encode()).hexdigest()[:16]
        """Equal on ranks whose calls communicate alike; empty if this one does not communicate."""
        self._trained = recording.trained
        self._homes, self._held = graph.values, graph.held_storages
        self._updates, self._generators = recording.updates, recording.draws.generators

        positions = self.signature.positions
        self._initial = {found.value: positions[id(found.tensor)] for found in recording.outside}
        self._moved = {graph.values[value]: at for value, at in self._initial.items() if graph.values[value] in moved}
        self._slots = {graph.values[value]: slot for value, slot in recording.slots.items()}
        self._leaves = [
            (positions[id(leaf)], old, new) for leaf, old, new in recording.leaves if old is not None or new
        ]
        written = {graph.values[old] for op in graph.operators for old, _ in op.writes if not op.call.get("optimizer")}
        self._written = [at for value, at in self._initial.items() if graph.values[value] in written]
        written |= {graph.values[value] for op in graph.operators if "first_run_only" in op.call for value in op.reads}
        self._buffers = [
            (at, storage.size_bytes)
            for value, at in self._initial.items()
            if graph.values[value] in written
            for storage in [graph.storages[graph.values[value]]]
            if storage.role is Role.BUFFER and storage.size_bytes <= RESTORED_BUFFER_BYTES
        ]
        self._result, self._edits = recording.result, recording.edits
        self._effects = [(place.put, content) for place, content in recording.effects]

    def drop_reducers(self) -> None:
        """Plain DDP has built its own again, if it was used since the last call."""
        for ddp in self._trained:
            if not reducer.is_dropped(ddp):
                if cause := reducer.unsupported(ddp):
                    raise CaptureError(f"{cause}.")
                reducer.drop(ddp)

    def __call__(self, call: Call, tensors: list[Any]) -> Any:
        """`tensors` come from `signature.bind`. The list is emptied, so that a dropped gradient is really freed."""
        initial = {value: tensors[at] for value, at in self._initial.items()}
        leaves = [(tensors[at], old, new) for at, old, new in self._leaves]
        owners = defaultdict(list)
        for leaf, old, _ in leaves:
            if old is not None:
                owners[self._homes[old]].append(leaf)
        homes: dict[int, torch.Tensor | StateSlot] = {storage: tensors[at] for storage, at in self._moved.items()}
        buffers = [(tensors[at], size_bytes) for at, size_bytes in self._buffers]
        torch.autograd.graph.increment_version([tensors[at] for at in self._written])  # kernels run below autograd
        tensors.clear()
        run = Run(self._updates, self._generators, homes | self._slots, owners, buffers, self.device, self._arena)
        outputs = run.execute(self._code, initial)

        results = _Results(self, call, outputs)
        for leaf, old, new in leaves:
            if new is None or old is None or self._homes[old] != self._homes[new.value]:
                leaf.grad = None if new is None else results.tensor(new)
        for put, content in self._effects:
            put(results.fill(content.tree) if isinstance(content, Template) else content)
        for argument, parts in self._edits:
            trees.refill(call.items[argument.position], results.fill(parts))
        return results.fill(self._result)

    def is_held(self, value: int) -> bool:
        return self._homes[value] in self._held


class _Results:
    """Fills a recording's templates with the tensors of one run."""

    def __init__(self, program: Program, call: Call, outputs: dict[int, torch.Tensor]) -> None:
        self._program, self._call, self._outputs = program, call, outputs

    def tensor(self, view: View) -> torch.Tensor:
        base = self._outputs[view.value]
        if self._program.is_held(view.value):
            return view_of(base, view.layout, start_bytes_of(base))
        return base if Layout.of(base) == view.layout else view_of(base, view.layout)

    def fill(self, template: Any) -> Any:
        return trees.mapped(template, self._convert, (View, Attached, Argument, Deferred))

    def _convert(self, item: View | Attached | Argument | Deferred) -> Any:
        if isinstance(item, Argument):
            return self._call.items[item.position]
        if isinstance(item, Deferred):
            return item.function(*self.fill(item.operands))
        if isinstance(item, View):
            return self.tensor(item)
        with torch.enable_grad():
            return _SpentHistory.apply(torch.empty(0, requires_grad=True), [self.tensor(item.view)])


class _SpentHistory(torch.autograd.Function):
    """A result that eager could differentiate later must fail loudly if anyone tries, not pass for a constant."""

    @staticmethod
    def forward(_: Any, __: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        return result[0].detach()

    @staticmethod
    def backward(*_: Any) -> None:
        raise RuntimeError("a planned step keeps no autograd history. Call backward() inside the planned function")
