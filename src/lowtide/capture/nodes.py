"""Describes a kernel that the step has issued: as a call, as this call's sizes, and as a form for all sizes."""

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from lowtide.capture import trail
from lowtide.capture.paths import Form, Paths
from lowtide.capture.shapes import New, Operand, Shape, kind_of, masked
from lowtide.capture.sizes import Sizes
from lowtide.ir import kernels, libraries
from lowtide.ir.calls import (
    FIRST_OWN_EXTENT,
    Extent,
    KernelCall,
    Layout,
    Named,
    Number,
    View,
    shared_view,
    views,
)
from lowtide.ir.tensors import constant_of, layout_of, start_bytes_of
from lowtide.private import OpOverload


class Issued:
    """One kernel's arguments as plain data. `TypeError` if one of them has no such form."""

    def __init__(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], autocast: Named) -> None:
        self.func, self.operands = func, list[torch.Tensor]()
        self.coefficients, self.extents = list[Any](), list[Any]()
        kinds = kernels.argument_kinds(func)
        plain = [self._plain(item, kind) for item, kind in zip(args, kinds.values(), strict=False)]
        named = [(name, self._plain(item, kinds[name])) for name, item in kwargs.items()]
        grad = kernels.reads_grad_mode(func) and torch.is_grad_enabled()
        self.call = KernelCall(tuple(plain), tuple(named), grad=grad, autocast=autocast)
        """Each tensor is a view of its index among the operands, at offset zero."""

    def _plain(self, item: Any, kind: type | None) -> Any:
        if isinstance(item, torch.Tensor):
            self.operands.append(item)
            return shared_view(at := len(self.operands) - 1, layout_of(item, start_bytes_of(item)), at)
        if kind is Extent and item is not None:
            self.extents.append(tuple(item) if isinstance(item, list | tuple) else item)
            return Extent(self.extents[-1], FIRST_OWN_EXTENT + len(self.extents) - 1)
        if isinstance(item, list | tuple):
            return tuple([self._plain(part, kind) for part in item])
        if kind is Number and type(item) in (int, float, complex):
            self.coefficients.append(item)
            return Number(item, len(self.coefficients) - 1)
        return constant_of(item)

    def sizes(
        self, shape: Shape, operands: tuple[Layout, ...], switches: Hashable, paths: Paths, form: Callable[[], Form]
    ) -> Sizes:
        """`operands` have their real offsets. Kernels share a form if no rewrite or instruction can tell them apart."""
        new = [leaf for leaf in shape.leaves if isinstance(leaf, New)]
        layouts = (*operands, *(leaf.layout for leaf in new))
        returned = next((leaf for leaf in shape.leaves if isinstance(leaf, New | Operand)), None)
        first = returned and (returned.layout if isinstance(returned, New) else operands[returned.place])
        facts = [(kind_of(layout), not layout.offset, layout == first) for layout in layouts]
        facts += [(leaf.size_bytes == leaf.layout.span_bytes,) * 3 for leaf in new]
        results = tuple([leaf if isinstance(leaf, Operand) else type(leaf) for leaf in shape.leaves])
        arguments = masked((self.call.args, self.call.kwargs), sizes=False)
        facts += [
            (bool(each),) * 3 for each in self.extents if isinstance(each, float) and libraries.is_foreign(self.func)
        ]
        written = [operands[view.value] for view in self._written()]
        touched = () if "empty" in str(self.func) else (*layouts, *written)
        return Sizes(
            layouts,
            (*(first[:2] if first else (None, None)), *self.extents),
            tuple([leaf.size_bytes for leaf in new]),
            shape.flops,
            sum(layout.span_bytes for layout in touched),
            paths.form((self.func, arguments, self.call.grad, self.call.autocast, switches, results, *facts), form).id,
        )

    def _written(self) -> list[View]:
        named = kernels.bound(self.func, self.call.args, dict(self.call.kwargs))
        return [view for name in kernels.written_names(self.func) for view in views(named.get(name))]

    def form(self, shape: Shape, switches: Named, random: bool, pure: bool) -> Form:
        made, count = [at for at, leaf in enumerate(shape.leaves) if isinstance(leaf, New)], len(self.operands)
        new = {at: shared_view(count + n, shape.leaves[at].layout, count + n) for n, at in enumerate(made)}
        written = {view.value for view in self._written()}
        statistics = {view.value for view in kernels.silently_written(self.func, self.call.args)}
        return Form(
            sys.intern(str(self.func)),
            replace(self.call, results=tuple(map(new.get, range(len(shape.leaves)))), switches=switches),
            tuple(trail.WRITTEN * (at in written) + trail.STATISTICS * (at in statistics) for at in range(count)),
            len(made),
            random,
            has_effects=not pure,
        )
