"""The sizes of one call's nodes. A path says what is computed from what; these say how large it all is this time.

Equal kernels share one record, so a new length costs as many records as one layer has distinct kernels.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from lowtide.capture.shapes import Shape
from lowtide.ir.calls import Layout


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
    """Equal for kernels that differ only in their sizes, as far as any rewrite or generated line can tell."""
    id: int = 0
    skip: Callable[[Any], None] | None = None
    """Moves a generator past a random kernel's draw."""
    views: tuple[tuple[Any, ...], ...] = field(init=False)
    """The arguments of `as_strided` for each layout."""

    def __post_init__(self) -> None:
        self.views = tuple([layout[:3] for layout in self.layouts])


class SizeTable:
    """All that a step has learnt about sizes. It can be emptied between calls without losing a path or a plan."""

    def __init__(self) -> None:
        self._forms: dict[Hashable, int] = {}
        self.clear()

    def clear(self) -> None:
        self.shapes: dict[Hashable, Shape | str] = {}
        self.by_id = [Sizes()]
        """The first is for nodes whose sizes are part of their path."""
        self._by_key: dict[Hashable, Sizes] = {}

    def form(self, key: Any) -> int:
        return self._forms.setdefault(key, len(self._forms))

    def interned(self, key: Hashable, make: Callable[[], Sizes]) -> Sizes:
        if (sizes := self._by_key.get(key)) is None:
            sizes = self._by_key[key] = make()
            sizes.id = len(self.by_id)
            self.by_id.append(sizes)
        return sizes
