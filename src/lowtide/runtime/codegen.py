"""Writes a plan out as one straight-line Python function, so that a step costs a kernel call and little else.

Each allocation is one local variable, deleted at its last use. The function takes a `Run`, which does the rarer work,
and the tensor of each initial value; it returns the tensors that the caller is owed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from lowtide.capture import private, shortcuts
from lowtide.capture.calls import (
    GeneratorNumber,
    Layout,
    View,
    arguments,
    decode,
    find_operator,
    flat_results,
    start_bytes_of,
)
from lowtide.capture.collectives import WAIT
from lowtide.capture.generators import START, Draws, Origin
from lowtide.capture.interrupts import interrupts_deferred
from lowtide.capture.kernels import WRITERS
from lowtide.capture.optimizers import UPDATE
from lowtide.capture.step import Recording
from lowtide.core.costs import Costs, Request
from lowtide.core.graph import COLLECTIVE, Operator
from lowtide.core.plan import Action, Instruction, Plan
from lowtide.core.simulate import Block, blocks
from lowtide.device.arena import SYSTEM, Arena, Script
from lowtide.device.interface import Device
from lowtide.runtime.bindings import quickest


@dataclass(frozen=True)
class Code:
    function: Callable[..., dict[int, torch.Tensor]]
    arena_bytes: int
    carried_bytes: int
    """How much of the arena the plan expects to be resident between calls."""


def view_of(base: torch.Tensor, layout: Layout, start_bytes: int = 0) -> torch.Tensor:
    return layout.view(base.untyped_storage(), start_bytes)


@interrupts_deferred()
def generate(recording: Recording, costs: Costs, plan: Plan, device: Device, arena: Arena | None) -> Code:
    writer = _Writer(recording, costs, plan, device, arena)
    outputs = ", ".join(f"{v}: {writer.places[v][0]}" for v in recording.returned)
    source = "\n ".join(["def planned_step(run, initial):", *writer.lines, f"return {{{outputs}}}"])
    exec(compile(source, "<lowtide plan>", "exec"), writer.names)
    return Code(writer.names.pop("planned_step"), writer.arena_bytes, writer.resident_bytes)


class _Writer:
    def __init__(self, recording: Recording, costs: Costs, plan: Plan, device: Device, arena: Arena | None) -> None:
        self.graph, self.costs, self.arena = recording.graph, costs, arena
        self.updates, self.draws, self.collectives = recording.updates, recording.draws, recording.collectives
        self.asynchronous = device.asynchronous
        self.lines: list[str] = []
        self.names: dict[str, Any] = {
            "arm": arena and arena.arm,
            "release": arena and arena.release,
            "view_of": view_of,
            "start_of": start_bytes_of,
            "shortcuts": shortcuts,
            "flat": flat_results,
            "grad_mode": private.set_grad_enabled,
            "scripts": [],
        }
        self.places: dict[int, tuple[str, Layout]] = {}
        """The variable that holds each value's latest copy, and that tensor's layout."""
        self.arena_bytes = self.resident_bytes = 0
        self._constants: dict[Any, str] = {}
        self._armed = False
        self._ran: set[int] = set()
        self._leaving: dict[int, list[int]] = defaultdict(list)
        """By moment, the values whose spills must have ended after it."""
        self._arriving: set[int] = set()
        """Values that were fetched, and that nothing has waited for."""

        found = blocks(self.graph, plan.instructions)
        self._variables = {birth: f"b{number}" for number, block in enumerate(found) for birth in block.values}
        self._births = {block.values[0] for block in found if block.values}
        runs = Counter(step.index for step in plan.instructions if step.action is Action.RUN)
        self._reruns = {index for index, count in runs.items() if count > 1}
        self._origins = {o for o in (*self.draws.jumps.values(), *self.draws.final.values()) if isinstance(o, int)}
        self._dropped = {self.graph.values[old] for _, old, _ in recording.leaves if old is not None}
        ending: dict[int, list[Block]] = defaultdict(list)
        for block in found:
            if block.values:
                ending[block.last].append(block)

        for outside in recording.outside:
            self.places[outside.value] = f"h{self.graph.values[outside.value]}", Layout.of(outside.twin)
            self.lines.append(f"{self.places[outside.value][0]} = initial.pop({outside.value})")
        self._free(ending[-1])
        for moment, step in enumerate(plan.instructions):
            if step.release_to is not None and arena:
                self.lines.append(f"release({step.release_to})")
                self.resident_bytes = min(self.resident_bytes, step.release_to)
            {Action.RUN: self._run, Action.SPILL: self._spill, Action.FETCH: self._fetch}[step.action](moment, step)
            self._settle(self._leaving.pop(moment, ()))
            self._free(ending[moment])
        self._arm([])
        for number, origin in self.draws.final.items():
            self._jump(self.draws, number, origin)

    def _constant(self, item: Any) -> str:
        key = id(item) if isinstance(item, torch.Tensor | torch.Generator) else (type(item), item)
        if key not in self._constants:
            self._constants[key] = f"c{len(self._constants)}"
            self.names[self._constants[key]] = item
        return self._constants[key]

    def _is_held(self, value: int) -> bool:
        return self.graph.values[value] in self.graph.held_storages

    def _expression(self, item: Any) -> str:
        if isinstance(item, View):
            return self._view(item)
        if isinstance(item, GeneratorNumber):
            return self._constant(self.draws.generators[item.number])
        if isinstance(item, list):
            return f"({''.join(self._expression(part) + ', ' for part in item)})"
        return repr(item) if item is None or isinstance(item, int | str) or item == 0.0 else self._constant(item)

    def _view(self, view: View) -> str:
        (variable, base), layout, held = self.places[view.value], view.layout, self._is_held(view.value)
        if layout == base:
            return variable
        if (layout.dtype, layout.conj, layout.neg) != (base.dtype, base.conj, base.neg):
            return f"view_of({variable}, {self._constant(layout)}, {f'start_of({variable})' if held else 0})"
        offset = f"{variable}.storage_offset() + " * (held and layout.offset > 0) + str(layout.offset)
        same_start = layout.offset == base.offset
        return f"{variable}.as_strided({layout.shape}, {layout.stride}{'' if same_start else ', ' + offset})"

    def _arm(self, requests: list[tuple[int, int]]) -> None:
        requests = requests if any(size and offset != SYSTEM for size, offset in requests) else []
        if self.arena and (requests or self._armed):
            self.lines.append(f"arm({self._script(requests)})")
            self._armed = bool(requests)

    def _script(self, requests: list[tuple[int, int]]) -> str:
        if not requests or not self.arena:
            return "None"
        self.names["scripts"].append(script := Script(requests))
        self.names[name := f"a{len(self.names['scripts'])}"] = script.address
        return name

    def _occupy(self, offset: int | None, size_bytes: int) -> int:
        if offset is None:
            return SYSTEM
        self.resident_bytes = max(self.resident_bytes, offset + size_bytes)
        self.arena_bytes = max(self.arena_bytes, self.resident_bytes)
        return offset

    def _requests(self, step: Instruction, overwriting: bool) -> list[tuple[int, int]]:
        sizes = [self.graph.sizes_bytes[value] for value in self.graph.operators[step.index].makes]
        starts: dict[int | None, int] = dict(enumerate(map(self._occupy, step.offsets, sizes)))
        starts[None] = self._occupy(step.workspace_offset, step.workspace_bytes)
        requests = self.costs.operators[step.index].requests or [Request(size, at) for at, size in enumerate(sizes)]
        return [
            (r.size_bytes, SYSTEM if start == SYSTEM or r.offset_bytes is None else start + r.offset_bytes)
            for r in requests
            if not (overwriting and r.result is not None)
            for start in [starts.get(r.result, SYSTEM)]
        ]

    def _run(self, moment: int, step: Instruction) -> None:
        operator, first = self.graph.operators[step.index], step.index not in self._ran
        self._ran.add(step.index)
        self._await_fetches(operator.reads)
        overwriting = operator.overwrites is not None and (moment, operator.makes[0]) not in self._births
        requests = self._requests(step, overwriting)
        afterwards = self._draw(step.index, first) if operator.random else None
        if operator.target == UPDATE:
            self._update(step, requests)
        elif operator.target.startswith(COLLECTIVE):
            self._collective(step.index, operator)
        else:
            self._arm(requests)
            if step.index in self._reruns and self.costs.operators[step.index].shortcut_s is not None:
                self._with_shortcut(moment, step.index, first)
            else:
                self._kernel(moment, operator, first, overwriting)
        self.places.update((new, self.places[old]) for old, new in operator.writes if old in self.places)
        if afterwards:
            self._arm([])
            self.lines.append(afterwards)

    def _kernel(self, moment: int, operator: Operator, first: bool, overwriting: bool) -> None:
        call = operator.call
        args, kwargs = arguments(call, lambda found: found)
        spent = () if first else call.get("first_run_only", ())
        for at in () if self.asynchronous else spent:
            args[at] = None
        made: list[View | None] = decode(call["results"])
        kernel = find_operator(WRITERS[operator.target] if overwriting else operator.target)
        schema = private.schema(kernel)
        if overwriting and schema.arguments[-1].is_out:
            assert made[0] and operator.overwrites is not None
            kwargs[schema.arguments[-1].name] = View(operator.overwrites, made[0].layout)
        parts = [*map(self._expression, args), *(f"{name}={self._expression(item)}" for name, item in kwargs.items())]
        for at in spent if self.asynchronous else ():  # a GPU library may take another kernel if there are none
            parts[at] += ".clone()"
        text = f"{self._constant(quickest(kernel, args, kwargs))}({', '.join(parts)})"
        targets = [self._variables[moment, view.value] if view else "_" for view in made]
        lists = ["List" in str(returned.type) for returned in schema.returns]
        if any(made) and lists == [False]:
            text = f"{targets[0]} = {text}"
        elif any(made):
            text = f"{', '.join(targets)}, = {f'flat({text})' if any(lists) else text}"
        self.lines += ["grad_mode(True)", text, "grad_mode(False)"] if call.get("grad") else [text]
        if any(made) and not all(made):
            self.lines.append("del _")
        self.places.update(
            (view.value, (target, view.layout)) for view, target in zip(made, targets, strict=True) if view
        )

    def _with_shortcut(self, moment: int, index: int, first: bool) -> None:
        operator = self.graph.operators[index]
        x, weight, bias = map(self._expression, decode(operator.call["args"][:3]))
        made = decode(operator.call["results"])
        targets = [self._variables[moment, view.value] for view in made]
        if first:
            self._kernel(moment, operator, first, overwriting=False)
            self._arm([])
            self.lines.append(f"notes{index} = shortcuts.take_notes({weight}, {targets[1]}, {targets[2]})")
        else:
            self.lines.append(f"{', '.join(targets)} = shortcuts.redo({x}, {bias}, notes{index})")
            self.places.update((view.value, (name, view.layout)) for view, name in zip(made, targets, strict=True))

    def _update(self, step: Instruction, requests: list[tuple[int, int]]) -> None:
        self._arm([])
        gradients = self._expression([gradient for _, _, gradient in self.updates[step.index].members])
        start = step.workspace_offset or 0
        room = start, start + step.workspace_bytes
        self.lines.append(f"run.update({step.index}, {gradients}, {self._script(requests)}, {room})")

    def _collective(self, index: int, operator: Operator) -> None:
        self._arm([])
        if operator.target == WAIT:
            self.lines.append(f"run.wait({self.graph.producers[operator.reads[0]]})")
        else:
            tensor = self._expression(decode(operator.call["args"][0]))
            self.lines.append(f"run.start({index}, {self._constant(self.collectives[index])}, {tensor})")

    def _draw(self, index: int, first: bool) -> str | None:
        """Give a random operator its generator's state, and return the line that must follow it."""
        number = self.draws.source[index]
        generator = self._constant(self.draws.generators[number])
        if not first:
            self._arm([])
            self.lines.append(f"kept = {generator}.get_state(); {generator}.set_state(before{index})")
            return f"{generator}.set_state(kept)"
        if index in self.draws.jumps:
            self._jump(self.draws, number, self.draws.jumps[index])
        if index in self._reruns:
            self._arm([])
            self.lines.append(f"before{index} = {generator}.get_state()")
        return f"after{index} = {generator}.get_state()" if index in self._origins else None

    def _jump(self, draws: Draws, number: int, origin: Origin) -> None:
        if isinstance(origin, int):
            state = f"run.generator_states[{number}]" if origin == START else f"after{origin}"
        else:
            state = self._constant(origin)
        self.lines.append(f"{self._constant(draws.generators[number])}.set_state({state})")

    def _settle(self, values: Iterable[int]) -> None:
        """Later kernels wait for these values' transfers. Only then may their bytes be written, read or freed."""
        for value in values if self.asynchronous else ():
            held = self._is_held(value)
            self.lines.append(f"run.state.settle({self.graph.values[value]})" if held else f"run.store.settle({value})")

    def _await_fetches(self, values: Iterable[int]) -> None:
        due = sorted(self._arriving.intersection(values))
        self._arriving.difference_update(due)
        self._settle(due)

    def _spill(self, moment: int, step: Instruction) -> None:
        self._arm([])
        self._await_fetches([step.index])
        self._leaving[moment + step.overlap].append(step.index)
        if self._is_held(step.index):
            self.lines.append(f"run.state.spill({self.graph.values[step.index]})")
        else:
            self.lines.append(f"run.store.write({step.index}, {self.places[step.index][0]}.untyped_storage())")

    def _fetch(self, moment: int, step: Instruction) -> None:
        self._arriving.add(step.index)
        size_bytes = self.graph.sizes_bytes[step.index]
        offset = self._occupy(step.offsets[0] if step.offsets else None, size_bytes)
        if self._is_held(step.index):
            self._arm([])
            self.lines.append(f"run.state.fetch({self.graph.values[step.index]}, {offset}, {size_bytes})")
            return
        self._arm([(size_bytes, offset)])
        variable, layout = self._variables[moment, step.index], self.places[step.index][1]
        self.places[step.index] = variable, layout
        self.lines.append(f"{variable} = run.fetch({step.index}, {self._constant(layout)})")

    def _free(self, ended: list[Block]) -> None:
        for block in ended:
            self._await_fetches(value for _, value in block.values)
            storage = self.graph.values[block.values[0][1]]
            if storage in self._dropped:
                self.lines.append(f"del h{storage}; run.drop_gradient({storage})")
            elif storage in self.graph.held_storages:
                self.lines.append(f"run.state.evict({storage})")
            else:
                self.lines.append(f"del {self._variables[block.values[0]]}")
