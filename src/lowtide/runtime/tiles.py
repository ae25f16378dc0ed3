"""Whether a program's tiles suit the sizes of the present call: they must be possible, exact, and within their room."""

from collections.abc import Sequence
from dataclasses import replace

from lowtide.capture.builder import Links, origin
from lowtide.capture.sizes import Sizes
from lowtide.core.graph import Cut, Graph, Narrowing, Operator
from lowtide.ir.calls import KernelCall, Layout, View, layout_at, own_slot, with_views
from lowtide.rewrite import tiles
from lowtide.rewrite.tiles.exactness import Tester

_MAX_KNOWN = 256


class TileGuard:
    def __init__(self, *graphs: tuple[Graph, Graph, Links]) -> None:
        """Each is whole at the sizes of the call that was planned, and in tiles at those that it has room for."""
        self._parts = [part for whole, tiled, links in graphs for part in _parts(whole, tiled, links)]
        self.exact = any(tiled.tiling and tiled.tiling.exact for _, tiled, _ in graphs)

    def admits(self, sizes: Sequence[Sizes], tester: Tester) -> bool:
        """`sizes` may be those of a call that has not ended."""
        return all(part.admits(sizes, tester if self.exact else None) for part in self._parts)


def _parts(whole: Graph, tiled: Graph, links: Links) -> list["_Part"]:
    parts = tiles.operators_of(whole, tiled.tiling) if tiled.tiling else []
    rooms: dict[str, list[tuple[View, int]]] = {}
    for operator in tiled.operators if parts else ():
        for view in operator.call.results if isinstance(operator.call, KernelCall) else ():
            if view and tiled.storages[tiled.values[view.value]].added:
                name, slot = own_slot(operator.name, view.slot)
                rooms.setdefault(origin(name), []).append((view._replace(slot=slot), tiled.sizes_bytes[view.value]))
    return [_Part(part, operators, links, rooms) for part, operators in parts]


class _Part:
    def __init__(
        self, part: Cut | Narrowing, operators: list[Operator], links: Links, rooms: dict[str, list[tuple[View, int]]]
    ) -> None:
        self._part, self._operators, self._positions = part, operators, list(map(links.position, operators))
        self._rooms = [rooms.get(origin(operator.name), []) for operator in operators]
        self._links = tiles.links_of(part, operators, None) or ()
        self._admitted: set[tuple[Sizes, ...]] = set()

    def admits(self, sizes: Sequence[Sizes], tester: Tester | None) -> bool:
        own = tuple([sizes[at] for at in self._positions if at < len(sizes)])
        if not own or own in self._admitted:
            return True
        operators = [resized(operator, each) for operator, each in zip(self._operators, own, strict=False)]
        if tiles.links_of(self._part, operators, None) != self._links[: len(own)]:
            return False
        pairs = ((each, room) for each, rooms in zip(own, self._rooms, strict=False) for room in rooms)
        if any(_layout(view, each).span_bytes > room_bytes for each, (view, room_bytes) in pairs):
            return False
        if tester and tiles.links_of(self._part, operators, tester) is None:
            return False
        if len(self._admitted) > _MAX_KNOWN:
            self._admitted.clear()
        self._admitted.add(own)
        return True


def _layout(view: View, sizes: Sizes) -> Layout:
    return view.layout if view.slot == -1 else layout_at(view.slot, sizes.layouts)._replace(dtype=view.layout.dtype)


def resized(operator: Operator, sizes: Sizes) -> Operator:
    assert isinstance(operator.call, KernelCall)
    call = with_views(operator.call, lambda view: view._replace(layout=_layout(view, sizes)), sizes.extents)
    return replace(operator, call=call)
