"""Templates at the sizes of a call. A new length costs one launch for each distinct kernel, however deep the model."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch

from lowtide import private
from lowtide.capture.paths import Paths
from lowtide.capture.sizes import Sizes
from lowtide.core.graph import Operator
from lowtide.ir.calls import Layout
from lowtide.ir.tensors import find_operator
from lowtide.runtime.templates import Template, filled, template_of

_LAUNCH_BYTES, _TENSOR_BYTES = 1000, 250


@dataclass(eq=False)
class Launch:
    id: int
    template: Template
    sizes: Sequence[Sizes]
    coefficients: Sequence[Sequence[Any]]
    made_bytes: Sequence[int]

    @cached_property
    def operands(self) -> list[Layout]:
        return [each.layout(self.sizes) for each in self.template.operands]

    @cached_property
    def results(self) -> list[Layout]:
        return [each.layout(self.sizes) for each in self.template.results]

    @cached_property
    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        return self.template.arguments(self.sizes, self.coefficients)


class Launches:
    """They last as long as the table of sizes that they were made from."""

    def __init__(self, paths: Paths) -> None:
        self.table, self.by_id = paths.sizes, list[Launch]()
        self.native: Any = torch.classes.lowtide_native.Launches() if paths.tracker.is_compiled else None
        if self.native is not None:
            self._add, self._rehearse = self.native.add, self.native.rehearse
        self._known: dict[Hashable, Launch] = {}
        self._templates: dict[Template, Template] = {}
        self._of_examples: dict[tuple[int, bool], tuple[Template, Operator]] = {}

    def template(self, operator: Operator, overwriting: bool) -> tuple[Template, list[str]]:
        """Equal ones are one object."""
        template, names = template_of(operator, overwriting)
        count = len(self._templates)
        template = self._templates.setdefault(template, template)
        self.table.size_bytes += (len(self._templates) - count) * (
            _LAUNCH_BYTES + _TENSOR_BYTES * len(template.operands)
        )
        return template, names

    def template_of_piece(self, operator: Operator, overwriting: bool) -> tuple[Template, list[str]]:
        """For an operator that many plans share."""
        if (key := (id(operator), overwriting)) not in self._of_examples:
            self._of_examples[key] = self.template(operator, overwriting)[0], operator
        return self._of_examples[key][0], []

    def launch(self, template: Template, sources: Sequence[Sequence[int]]) -> Launch:
        """`sources` has the ids of the sizes and the coefficients of each node that it stands for."""
        if (found := self._known.get(key := (id(template), *map(tuple, sources)))) is None:
            table = self.table
            sizes, coefficients = [table.by_id[at] for at, _ in sources], [table.coefficients[at] for _, at in sources]
            made_bytes = [each.storage_bytes(sizes) for each in template.results]
            found = Launch(len(self.by_id), template, sizes, coefficients, made_bytes)
            if self.native is not None:
                self._define(found)
            self.by_id.append(self._known.setdefault(key, found))
            table.size_bytes += _LAUNCH_BYTES + _TENSOR_BYTES * len(template.operands)
        return found

    def _define(self, launch: Launch) -> None:
        """PyTorch itself parses a plain kernel's arguments, in a call that stops short of the kernel."""
        template, numbers = launch.template, list[int]()
        for each in (*template.operands, *template.results):
            shape, stride, offset, dtype, _, conj, neg = each.layout(launch.sizes)
            numbers += _dtype_number(dtype), +conj, +neg, offset, len(shape), *shape, *stride
        self._add(numbers, len(template.operands), [-1 if slot is None else slot for slot in template.slots])
        if template.is_plain:
            args, kwargs = template.arguments(launch.sizes, launch.coefficients)
            args, kwargs = filled(args, _stand_in), {name: filled(item, _stand_in) for name, item in kwargs.items()}
            self._rehearse(True)
            try:
                with private.tracker_dispatch():
                    private.entry_point(find_operator(template.target))(*args, **kwargs)
            except BaseException:
                self._rehearse(False)
                self.by_id.append(launch)  # its number is taken
                raise


@cache
def _dtype_number(name: str) -> int:
    return torch.classes.lowtide_native.Launches().number_of(getattr(torch, name))


@cache
def _stand_in(place: int) -> torch.Tensor:
    """Its offset is the operand's place."""
    with private.bare_dispatch():
        return torch.empty(0, dtype=torch.uint8, device="cpu").as_strided((0,), (1,), place)
