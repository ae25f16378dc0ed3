"""An operator's call apart from its storages and sizes. Equal layers share one template, in every plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from lowtide.capture.builder import origin
from lowtide.capture.sizes import Sizes
from lowtide.core.graph import Operator
from lowtide.ir.calls import (
    SHARED_COUNT,
    Derived,
    Elsewhere,
    Extent,
    KernelCall,
    Layout,
    Named,
    Number,
    Slot,
    UpdateCall,
    View,
    layout_at,
    views,
)
from lowtide.ir.kernels import WRITERS
from lowtide.ir.libraries import is_foreign
from lowtide.ir.tensors import find_operator, real
from lowtide.private import schema


@dataclass(frozen=True, slots=True)
class Tensor:
    """Where each call finds a layout: among the sizes of one of the nodes that the operator stands for."""

    source: int
    slot: int | Derived
    dtype: str
    fixed: Layout | None
    """Where it is the same in every call."""

    def layout(self, sizes: Sequence[Sizes]) -> Layout:
        own = self.fixed or layout_at(self.slot, sizes[self.source].layouts)
        return own if own.dtype == self.dtype else own._replace(dtype=self.dtype)

    def storage_bytes(self, sizes: Sequence[Sizes]) -> int:
        """For a result."""
        layout, own = self.layout(sizes), sizes[self.source]
        is_issued = (
            isinstance(self.slot, int) and self.slot >= len(own.layouts) - len(own.made_bytes) and not self.fixed
        )
        if is_issued and layout is own.layouts[self.slot]:  # type: ignore[index]
            return own.made_bytes[self.slot - len(own.layouts)]  # type: ignore[operator]
        return layout.start_bytes + layout.span_bytes


@dataclass(frozen=True, slots=True)
class Operand:
    place: int


_shared_tensor, _shared_operand = lru_cache(SHARED_COUNT)(Tensor), lru_cache(SHARED_COUNT)(Operand)


@dataclass(frozen=True, slots=True)
class _Size:
    source: int
    slot: int | Derived


@dataclass(frozen=True, slots=True)
class _Coefficient:
    source: int
    slot: int


@dataclass(frozen=True, slots=True)
class _Literal:
    """1, 1.0 and True differ, and so do the two zeros."""

    text: str
    value: Any = field(compare=False)


@dataclass(frozen=True, slots=True)
class Template:
    target: str
    operands: tuple[Tensor, ...]
    is_kernel: bool = False
    args: tuple[Any, ...] = ()
    kwargs: Named = ()
    results: tuple[Tensor, ...] = ()
    slots: tuple[int | None, ...] = ()
    """For each thing that it returns, its place among the results."""
    switches: Named | None = None
    """None if none can change what it does."""
    random: bool = False
    grad: bool = False
    autocast: Named = ()
    is_foreign: bool = False
    statistics: tuple[int, ...] = ()
    """The operands that are running statistics, which only one run in a call may update."""
    members: tuple[int, ...] = ()
    """An update's: each parameter's place in its `step()`. Their gradients alternate with them among the operands."""
    tensor_names: tuple[str, ...] = ()
    rows: int = 0

    @property
    def is_plain(self) -> bool:
        """Whether it is a kernel that needs nothing around it."""
        return self.is_kernel and not (self.random or self.grad or self.autocast or self.is_foreign or self.statistics)

    def arguments(
        self, sizes: Sequence[Sizes], coefficients: Sequence[Sequence[Any]]
    ) -> tuple[list[Any], dict[str, Any]]:
        """As its kernel takes them, but with an `Operand` for each tensor."""
        return _real(self.args, sizes, coefficients), {
            name: _real(item, sizes, coefficients) for name, item in self.kwargs
        }


def template_of(operator: Operator, overwriting: bool) -> tuple[Template, list[str]]:
    """With the names of the operators that it stands for beside its own.

    An `overwriting` one has the tensor that it writes over as one more operand.
    """
    call, maker = operator.call, _Maker()
    if isinstance(call, UpdateCall):
        members, names = tuple(each.number for each in call.members), tuple(name for name, _ in call.tensors)
        operands = tuple(Tensor(0, -1, view.layout.dtype, view.layout) for view in views(call))
        return Template(
            operator.target, operands, switches=call.switches, members=members, tensor_names=names, rows=call.rows
        ), []
    if not isinstance(call, KernelCall):
        return Template(operator.target, tuple(map(maker.tensor, views(call)))), []
    target, (args, kwargs) = (
        WRITERS[operator.target] if overwriting else operator.target,
        maker.plain((call.args, call.kwargs)),
    )
    if (
        overwriting
        and (out := maker.plain(call.results[0]))
        and (last := schema(find_operator(target)).arguments[-1]).is_out
    ):
        kwargs += ((last.name, out),)
    made = {view.value: maker.tensor(view) for view in call.results if view}
    template = Template(
        *(target, tuple(maker.operands), True, args, kwargs, tuple(made[value] for value in operator.makes)),
        slots=tuple(operator.makes.index(view.value) if view else None for view in call.results),
        switches=call.switches,
        random=operator.random,
        grad=call.grad,
        autocast=call.autocast,
        is_foreign=is_foreign(find_operator(target)),
        statistics=tuple(args[at].place for at in call.first_run_only if args[at]),
    )
    return template, maker.names


def filled(item: Any, tensor: Callable[[int], Any]) -> Any:
    """Arguments with each operand's tensor."""
    if isinstance(item, Operand):
        return tensor(item.place)
    return [filled(part, tensor) for part in item] if isinstance(item, list) else item


class _Maker:
    def __init__(self) -> None:
        self.operands, self.names = list[Tensor](), list[str]()

    def _located(self, slot: Slot) -> tuple[int, Any]:
        if not isinstance(slot, Elsewhere):
            return 0, slot
        if (name := origin(slot.operator)) not in self.names:
            self.names.append(name)
        return self.names.index(name) + 1, slot.slot

    def tensor(self, view: View) -> Tensor:
        source, slot = self._located(view.slot)
        return _shared_tensor(source, slot, view.layout.dtype, view.layout if slot == -1 else None)

    def plain(self, item: Any) -> Any:
        if isinstance(item, View):
            self.operands.append(self.tensor(item))
            return _shared_operand(len(self.operands) - 1)
        if isinstance(item, tuple):
            return tuple([self.plain(part) for part in item])
        if isinstance(item, Number | Extent):
            return (_Size if isinstance(item, Extent) else _Coefficient)(*self._located(item.slot))
        return _Literal(repr(item), item) if isinstance(item, bool | float | complex) else item


def _real(item: Any, sizes: Sequence[Sizes], coefficients: Sequence[Sequence[Any]]) -> Any:
    match item:
        case tuple():
            return [_real(part, sizes, coefficients) for part in item]
        case _Size(source, slot):
            own = sizes[source]
            return real(slot.of(own.layouts) if isinstance(slot, Derived) else own.extents[slot], repr)
        case _Coefficient(source, slot):
            return coefficients[source][slot]
        case _Literal():
            return item.value
    return real(item, repr)
