"""The sizes and coefficients of nodes. A path says what is computed from what; these say how large it is this time.

Equal kernels share one record, so a new length costs as many records as one layer has distinct kernels.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from lowtide.capture.shapes import Shape
from lowtide.ir.calls import Layout

_RECORD_BYTES, _LAYOUT_BYTES = 1200, 700
"""About what each takes, with its keys and the tracker's copy."""


@dataclass(eq=False, slots=True)
class Sizes:
    layouts: tuple[Layout, ...] = ()
    """Of each operand, and then of each new result. A view's `slot` is its place here."""
    extents: tuple[Any, ...] = ()
    """The value of each `Extent` among the arguments."""
    made_bytes: tuple[int, ...] = ()
    flops: int = 0
    moved_bytes: int = 0
    form: int = 0
    id: int = 0
    skip: Callable[[Any], None] | None = None
    """Moves a generator past a random kernel's draw."""


class SizeTable:
    """All that a step has learnt about sizes."""

    def __init__(self) -> None:
        self.shapes: dict[Hashable, Shape | str] = {}
        self.by_id = [Sizes()]
        """The first is for nodes whose sizes are part of their form."""
        self.coefficients: list[tuple[Any, ...]] = [()]
        self.size_bytes = 0
        """About what it takes. Those who keep something for each record add their own."""
        self._by_key: dict[Hashable, Sizes] = {}
        self._coefficient_ids, self._shape_ids = {"()": 0}, dict[Hashable, int]()

    def interned(self, key: Hashable, make: Callable[[], Sizes]) -> Sizes:
        if (sizes := self._by_key.get(key)) is None:
            sizes = self._by_key[key] = make()
            sizes.id = len(self.by_id)
            self.by_id.append(sizes)
            self.size_bytes += _RECORD_BYTES + _LAYOUT_BYTES * len(sizes.layouts)
        return sizes

    def coefficients_id(self, coefficients: tuple[Any, ...]) -> int:
        """1, 1.0 and True differ, and so do the two zeros."""
        if (text := repr(coefficients)) not in self._coefficient_ids:
            self._coefficient_ids[text] = len(self.coefficients)
            self.coefficients.append(coefficients)
        self.size_bytes += _RECORD_BYTES * bool(coefficients)  # the tracker remembers each kernel that has them
        return self._coefficient_ids[text]

    def shape_id(self, form: int, shape: Shape | None) -> int:
        return self._shape_ids.setdefault((form, shape), len(self._shape_ids))
