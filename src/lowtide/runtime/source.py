"""Writes lowered instructions out as one straight-line generator, so that each costs a kernel call and little else.

The generator yields the position that it waits for, or a `Handover`. Its source shows in tracebacks.
"""

import itertools
import linecache
import weakref
from collections.abc import Callable, Generator
from typing import Any

import torch

from lowtide import private
from lowtide.ir import batch_norm, kernels, libraries, switches
from lowtide.ir.calls import FUSED, Constant, Derived
from lowtide.ir.tensors import GENERATOR, conformed, find_operator, flat, real, start_bytes_of, view_of
from lowtide.runtime import instructions as to
from lowtide.runtime.bindings import quickest
from lowtide.runtime.scripts import Scripts

Steps = Generator[int | to.Handover, None, dict[int, torch.Tensor]]
_SERIAL = itertools.count(1)


def compile_plan(lowering: to.Lowering, scripts: Scripts) -> tuple[Callable[..., Steps], str]:
    """The generator function and its source.

    It takes a `Run`, the tensors from outside, and by position the coefficients and the sizes of the present call.
    """
    writer = _Writer(scripts)
    for instruction in lowering.instructions:
        writer.write(instruction)
    writer.write(to.Await(to.END))
    outputs = ", ".join(f"{number}: {variable}" for number, variable in lowering.outputs.items())
    source = "\n    ".join(
        ["def planned_step(run, outside, numbers, sizes):", *writer.lines, f"return {{{outputs}}}\n"]
    )
    file = f"<lowtide plan {next(_SERIAL)}>"
    writer.names |= {f"addresses{at}": address for at, address in enumerate(scripts.finish())}
    exec(compile(source, file, "exec"), writer.names)
    function = writer.names.pop("planned_step")
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    weakref.finalize(function, linecache.cache.pop, file, None)
    return function, source


def shifted(first: torch.Tensor, shape: Any, stride: Any, offset: int) -> torch.Tensor:
    """A view in a storage from outside, whose offsets count from the first tensor that was used."""
    return first.as_strided(shape, stride, first.storage_offset() + offset)


class _Writer:
    def __init__(self, scripts: Scripts) -> None:
        arena = scripts.arena
        self.lines: list[str] = []
        self.names: dict[str, Any] = {
            "arm": arena and arena.arm,
            "release_pages": arena and arena.release,
            "view_of": view_of,
            "shifted": shifted,
            "start_of": start_bytes_of,
            "conformed": conformed,
            "batch_norm": batch_norm,
            "flat": flat,
            "grad_mode": private.set_grad_enabled,
            "storage_of": private.storage_of,
            "as_issued": switches.as_issued,
            "find_operator": find_operator,
            "Handover": to.Handover,
            "END": to.END,
        }
        self._arena, self._scripts, self._armed = arena, scripts, False
        self._constants: dict[Any, str] = {}

    def write(self, instruction: to.Lowered) -> None:
        if not isinstance(instruction, to.Launch | to.RecomputeNorm | to.Fetch | to.Free | to.Take | to.ReleasePages):
            self._arm(())
        match instruction:
            case to.Launch():
                return self._launch(instruction)
            case to.Await(position):
                line = f"yield {'END' if position == to.END else position}"
            case to.Take(variable, number):
                line = f"{variable} = outside[{number}]"
            case to.Switch(changes):
                line = f"run.switch({changes!r})"
            case to.Commit():
                line = "run.commit()"
            case to.RecomputeNorm(name, position, x, bias, variables, requests):
                self._arm(requests)
                operands = f"{self._text(x)}, {self._text(bias)}, statistics{position}"
                line = f"{', '.join(variables)} = batch_norm.recompute({operands})  # {name!a}"
            case to.Update(name, position, members, tensors, requests, workspace, rows):
                operands = f"{self._text(members)}, {self._text(tensors)}"
                line = f"run.update({position}, {operands}, {self._script(requests)}, {workspace}, {rows})  # {name!a}"
            case to.StartCollective(position, tensor):
                line = f"run.start_collective({position}, {self._text(tensor)})"
            case to.WaitForCollective(started_at):
                line = f"run.wait_for_collective({started_at})"
            case to.Read(position, operands_read):
                line = f"yield Handover({position}, {self._text(operands_read)})"
            case to.AwaitRelease(numbers):
                line = f"if not run.has_released({numbers}): yield END"
            case to.Spill(value, variable):
                line = f"run.store.write({value}, storage_of({variable}))"
            case to.Fetch(value, variable, view, requests):
                self._arm(requests)
                line = f"{variable} = run.fetch({value}, {self._layout(view)})"
            case to.Settle(value):
                line = f"run.store.settle({value})"
            case to.MoveState(verb, arguments):
                line = f"run.state.{verb}({', '.join(map(str, arguments))})"
            case to.ReleasePages(start_bytes, stop_bytes):
                line = f"release_pages({start_bytes}, {stop_bytes})" if self._arena else "pass"
            case to.Free(variable):
                line = f"del {variable}"
        return self.lines.append(line)

    def _launch(self, launch: to.Launch) -> None:
        kernel, args, kwargs = find_operator(launch.target), launch.args, dict(launch.kwargs)
        parts, position = [self._text(item) for item in args], launch.position
        if launch.random or launch.unless_done or launch.statistics:
            self._arm(())
        if launch.statistics:
            given = ", ".join(parts[at] for at in launch.statistics)
            norm, needed = args[launch.statistics[0]].view.position, ", needed=True" * (launch.target == FUSED)
            self.lines.append(f"mean, variance = run.running_statistics({norm}, {given}{needed})")
            parts[launch.statistics[0]], parts[launch.statistics[1]] = "mean", "variance"
        headers = [f"if run.first_write({position}, {self._text(launch.unless_done)}):"] * bool(launch.unless_done)
        if launch.random and (overload := kernels.taking_generator(kernel)):
            kernel, kwargs["generator"] = overload, GENERATOR
            self.lines.append(f"generator = run.generator({position})")
        elif launch.random:
            headers.append(f"with run.as_default_generator({position}):")
        parts += [f"{name}={self._text(item)}" for name, item in kwargs.items()]
        if libraries.is_foreign(kernel):
            function = f"find_operator({str(kernel)!r})"
        else:
            function = self._constant(quickest(kernel, args, kwargs), kernel.overloadpacket.__name__.strip("_"))
        headers += [f"with as_issued({launch.autocast!r}):"] * bool(launch.autocast or libraries.is_foreign(kernel))
        text, start = f"{function}({', '.join(parts)})", len(self.lines)
        variables = [result[0] if result else "_" for result in launch.results]
        lists = ["List" in str(returned.type) for returned in private.schema(kernel).returns]
        if any(launch.results):
            unpacked = f"{', '.join(variables)}, = {f'flat({text})' if any(lists) else text}"
            text = f"{variables[0]} = {text}" if lists == [False] else unpacked
        self._arm(launch.requests)
        text += f"  # {launch.name!a}"
        self.lines += ["grad_mode(True)", text, "grad_mode(False)"] if launch.grad else [text]
        if headers:
            self._arm(())
        for header in reversed(headers):
            self.lines[start:] = [header, *(f"    {line}" for line in self.lines[start:])]
        if any(launch.results) and not all(launch.results):
            self.lines.append("del _")
        for variable, view in filter(None, launch.results) if launch.conforms else ():
            self._arm(())
            self.lines.append(f"{variable} = conformed({variable}, {self._layout(view)})")
        if launch.keeps_statistics:
            self._arm(())
            kept = f"{parts[1]}, {variables[1]}, {variables[2]}"
            self.lines.append(f"statistics{position} = batch_norm.keep_statistics({kept})")

    def _arm(self, requests: to.Requests) -> None:
        if self._arena and (requests or self._armed):
            self.lines.append(f"arm({self._script(requests)})")
            self._armed = bool(requests)

    def _script(self, requests: to.Requests) -> str:
        return f"addresses{self._scripts.add(requests)}" if requests and self._arena else "None"

    def _constant(self, item: Any, hint: str) -> str:
        key = type(item), repr(item) if isinstance(item, float | complex) else item
        if key not in self._constants:
            self._constants[key] = f"{hint}_{len(self._constants)}"
            self.names[self._constants[key]] = item
        return self._constants[key]

    def _text(self, item: Any) -> str:
        if isinstance(item, to.Operand):
            return self._view(item)
        if isinstance(item, to.Coefficient):
            return f"numbers[{item.position}][{item.slot}]"
        if isinstance(item, to.Size) and isinstance(item.slot, Derived):
            return self._derived(item.slot, item.position)
        if isinstance(item, to.Size):
            return f"sizes[{item.position}].extents[{item.slot}]"
        if isinstance(item, tuple):
            return f"({', '.join(map(self._text, item))}{',' * (len(item) == 1)})"
        if isinstance(item, Constant):
            return "generator" if item.kind == "generator" else self._constant(real(item, repr), _word(item))
        return repr(item) if item is None or isinstance(item, int | str) else self._constant(item, "number")

    def _derived(self, slot: Derived, position: int) -> str:
        return f"{self._constant(slot, 'part')}.of(sizes[{position}].layouts)"

    def _layout(self, view: to.Sized) -> str:
        if view.slot == -1:
            return self._constant(view.layout, "layout")
        own = f"sizes[{view.position}].layouts[{view.slot}]"
        own = self._derived(view.slot, view.position) if isinstance(view.slot, Derived) else own
        return f"{own}._replace(dtype={view.layout.dtype!r})"

    def _view(self, operand: to.Operand) -> str:
        """Which of these cases holds is part of a path, so it is the same for all sizes."""
        variable, base, view = operand.variable, operand.base, operand.view
        if (layout := view.layout) == base and not isinstance(view.slot, Derived):
            return variable
        if (layout.dtype, layout.conj, layout.neg) != (base.dtype, base.conj, base.neg):
            return f"view_of({variable}, {self._layout(view)}{f', start_of({variable})' * operand.from_outside})"
        place = repr(layout[:3]) if view.slot == -1 else f"sizes[{view.position}].views[{view.slot}]"
        place = f"{self._derived(view.slot, view.position)}[:3]" if isinstance(view.slot, Derived) else place
        return f"shifted({variable}, *{place})" if operand.from_outside else f"{variable}.as_strided(*{place})"


def _word(constant: Constant) -> str:
    return str(constant.name).partition(":")[0]
