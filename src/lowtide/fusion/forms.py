"""Writes a run of kernels out as one function with no sizes in it, its *form*, and as a call of that function.

Equal layers have equal forms, and so have batches of other lengths. A form takes three lists: `x`, the tensors that
the run does not make, each view on its own; `numbers`, its coefficients; and `sizes`, those that no tensor tells.
A batch norm's running statistics are the last two of `x`. A recomputation is given copies of them.
"""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lowtide.core.graph import Operator
from lowtide.fusion.edges import SAME, edge_between
from lowtide.fusion.members import COPIES, is_new, open_number, out_of_place
from lowtide.ir import batch_norm
from lowtide.ir.calls import Constant, Derived, Elsewhere, Extent, KernelCall, Layout, Number, View
from lowtide.ir.kernels import RUNNING_STATISTICS
from lowtide.ir.tensors import real


class Form(NamedTuple):
    source: str
    """The body of the function. It calls those of `lowtide.fusion.parts`, and leaves its tensors in `results`."""
    orders: tuple[tuple[int, ...], ...]
    """Each result is contiguous. This permutation gives it the layout that the step has seen."""


FORMS: dict[str, Form] = {}
"""By name. A call holds only that name, so no file can bring code in."""


class FusedCall(NamedTuple):
    call: KernelCall
    writes: tuple[tuple[int, int], ...]


class _Inexpressible(Exception):
    pass


def run_of(members: Sequence[Operator], needed: Collection[int], widths: tuple[int, ...] = ()) -> FusedCall | None:
    """`needed` are the values of theirs that others read. None if they have no form.

    `widths` are the model's own sizes, which the compiler may take as fixed.
    """
    writer = _Writer()
    try:
        for member in members:
            writer.add(member)
        return writer.finish(needed, widths)
    except _Inexpressible:
        return None


@dataclass(frozen=True, slots=True)
class _Size:
    dim: int

    def __call__(self, layout: Layout) -> int:
        return layout.shape[self.dim]


class _Held(NamedTuple):
    variable: str
    view: View
    operand: int | None = None
    """Its place in `x`, if it is a later version of a tensor from there."""


class _Writer:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._operands: list[View] = []
        self._numbers: list[Number] = []
        self._sizes: list[Extent | int] = []
        self._held: dict[int, _Held] = {}
        self._statistics: tuple[View, ...] = ()
        self._name = ""

    def add(self, member: Operator) -> None:
        call, self._name, variable = member.call, str(member.name), f"t{len(self._lines)}"
        assert isinstance(call, KernelCall)
        made = (call.args[0],) if member.writes else call.results
        dtypes = tuple(view and view.layout.dtype for view in made)
        self._lines.append(f"{variable} = typed({self._work(member, call)}, {dtypes!r})")
        for at, view in enumerate(call.results):
            if view:
                self._held[view.value] = _Held(f"{variable}[{at}]", self._elsewhere(view))
        for old, new in member.writes:
            before, view = self._held.pop(old, None), self._elsewhere(call.args[0])
            if before and edge_between(before.view.layout, view.layout) is not SAME:
                raise _Inexpressible
            operand = before.operand if before else self._place(view)
            self._held[new] = _Held(f"{variable}[0]", (before.view if before else view)._replace(value=new), operand)

    def _work(self, member: Operator, call: KernelCall) -> str:
        target = out_of_place(member.target)
        if number := open_number(member):
            self._numbers.append(Number(number.value, Elsewhere(self._name, number.slot)))
            return f"arithmetic({target!r}, {self._text(call.args[0])}, numbers[{len(self._numbers) - 1}])"
        if target in COPIES:
            return self._text(call.args[0])
        if target == "aten.slice_backward.default":
            gradient, (made,), (dim, start) = call.args[0], call.results, real(call.args[2:4], id)
            assert made
            before = slice(start, None).indices(length := made.layout.shape[dim])[0]
            return f"padded({self._text(gradient)}, {dim!r}, {before}, {length - before - gradient.layout.shape[dim]})"
        if target == batch_norm.TARGET:
            x, weight, bias, *statistics, _, momentum, eps = call.args
            if any(statistics) and (self._statistics or call.first_run_only != RUNNING_STATISTICS):
                raise _Inexpressible
            self._statistics = self._statistics or tuple(self._elsewhere(view) for view in statistics if view)
            return f"batch_norm(*{self._text((x, weight, bias, momentum, eps))}, {'x[-2:]' if any(statistics) else []})"
        options = ", ".join(f"{name!r}: {self._text(item)}" for name, item in call.kwargs)
        return f"kernel({target!r}, {self._text(call.args)}, {{{options}}})"

    def _text(self, item: Any) -> str:
        if isinstance(item, View):
            return self._tensor(item)
        if isinstance(item, tuple):
            return f"[{', '.join(map(self._text, item))}]"
        if isinstance(item, Number | Extent):
            return self._text(item.value)
        if isinstance(item, Constant):
            return f"constant({item.kind!r}, {item.name!r})"
        return f"float('{item}')" if isinstance(item, float) else repr(item)

    def _tensor(self, view: View) -> str:
        if (held := self._held.get(view.value)) is None:
            return f"x[{self._place(self._elsewhere(view))}]"
        if (edge := edge_between(held.view.layout, view.layout)) is None:
            raise _Inexpressible
        if edge is SAME:
            return held.variable
        first = len(self._sizes)
        for dim in edge.told:
            size, slot = view.layout.shape[dim], Elsewhere(self._name, Derived(view.slot, _Size(dim)))
            self._sizes.append(size if view.slot == -1 else Extent(size, slot))
        return f"viewed({held.variable}, {edge!r}, sizes[{first}:{len(self._sizes)}])"

    def _elsewhere(self, view: View) -> View:
        return view._replace(slot=Elsewhere(self._name, view.slot))

    def _place(self, view: View) -> int:
        for at, known in enumerate(self._operands):
            if known.value == view.value and known.layout.addressing() == view.layout.addressing():
                return at
        self._operands.append(view)
        return len(self._operands) - 1

    def finish(self, needed: Collection[int], widths: tuple[int, ...]) -> FusedCall:
        made = [held for value, held in self._held.items() if value in needed and held.operand is None]
        written = {held.operand: held for held in self._held.values() if held.operand is not None}
        writes = tuple((self._operands[at].value, held.view.value) for at, held in written.items())
        values = [view.value for view in self._operands]
        # The compiler takes two operands for two tensors, so it must not write one that the other is a view of.
        if any(values.count(old) > 1 for old, _ in writes) or not all(is_new(held.view.layout) for held in made):
            raise _Inexpressible
        if not (made or written) or not values:
            raise _Inexpressible
        orders = [_outermost_first(held.view.layout) for held in made]
        results = ", ".join(f"packed({held.variable}, {order})" for held, order in zip(made, orders, strict=True))
        lines = [
            *self._lines,
            f"results = [{results}]",
            *(f"x[{at}].copy_(joined({h.variable}))" for at, h in written.items()),
        ]
        form = Form("\n".join(lines), tuple(tuple(map(order.index, range(len(order)))) for order in orders))
        FORMS.setdefault(name := hashlib.sha256(form.source.encode()).hexdigest()[:16], form)
        changed = tuple(self._operands[at] for at in written)
        args = name, tuple(self._operands), changed, tuple(self._numbers), tuple(self._sizes), widths
        call = KernelCall((*args, *self._statistics), results=tuple(held.view for held in made))
        return FusedCall(replace(call, first_run_only=tuple(range(len(args), len(call.args)))), writes)


def _outermost_first(layout: Layout) -> list[int]:
    return sorted(range(len(layout.shape)), key=lambda at: (-layout.stride[at], layout.shape[at] == 1, at))
