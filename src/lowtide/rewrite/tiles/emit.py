"""Replaces each operator of a cut by its tiles, and lists them tile by tile, which is where the solvers start."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from lowtide.core.graph import Cut, Graph, Operator
from lowtide.ir.calls import Constant, KernelCall, View, derived
from lowtide.rewrite.editor import Editor, kernel_like
from lowtide.rewrite.factories import factory_call
from lowtide.rewrite.reads import order_reads
from lowtide.rewrite.tiles.axes import Tile, can_cut
from lowtide.rewrite.tiles.members import Member, needed_whole, with_own_shape

Place = tuple[int, int]
"""A cut and one of its tiles."""
_Placed = tuple[int, Operator]
LARGE_TOTAL_BYTES, _BLOCKS = 128 * 2**20, 4


def cut_up(graph: Graph, cuts: Sequence[tuple[Cut, Sequence[Member]]]) -> Graph:
    editor, readers, places = Editor(graph), defaultdict(list), dict[str | int, Place]()
    for operator in graph.operators:
        for value in operator.reads:
            readers[value].append(operator)
    for number, (cut, members) in enumerate(cuts):
        cutter = _Cutter(editor, cut, needed_whole(members, readers, set(graph.outputs)))
        for member in members:
            parts = list(cutter.sums(member) if member.summed else cutter.tiles(member))
            places |= {part.name: (number, index) for index, part in parts}
            editor.replace(member.operator.name, *(part for _, part in parts))
    graph = order_reads(editor.finish(), ())
    editor = Editor(graph)
    editor.reorder(_tile_by_tile(graph, places))
    return editor.finish()


def tile_of(operator: Operator) -> int | None:
    """The index of the tile that it works on, which ends its name."""
    found = re.search(r"/.*(?:tile|\.)(\d+)$", str(operator.name))
    return int(found[1]) if found else None


class _Cutter:
    def __init__(self, editor: Editor, cut: Cut, whole: set[int]) -> None:
        self._editor, self._cut, self._whole = editor, cut, whole
        self._tiles: dict[tuple[int, int], int] = {}
        """By the whole value and the tile's index."""

    def _views(self, member: Member, index: int) -> list[View]:
        """Its results are still the whole values."""
        found = member.tile_views(self._cut, index)
        for at, view in enumerate(found[: member.operand_count]):
            found[at] = view._replace(value=self._tiles[view.value, index]) if member.in_tiles[at] else view
        return found

    def _tile(self, member: Member, index: int, target: str, call: KernelCall, *writes: tuple[int, int]) -> Operator:
        tile = kernel_like(member.operator, f"tile{index}", target, call, *writes)
        return replace(tile, flops=member.operator.flops // self._cut.count)

    def tiles(self, member: Member) -> Iterator[_Placed]:
        editor, operator, filling = self._editor, member.operator, dict[int, int]()
        for value, at in member.products():
            if value in self._whole:
                empty = member.views[at]._replace(value=editor.next_value(value))
                target, call = factory_call(empty, None, member.call)
                filling[value] = empty.value
                yield 0, kernel_like(operator, f"whole{at}", target, with_own_shape(target, call))
        if operator.writes and not member.in_tiles[member.written_at]:
            yield from self._into_rows(member)
            return
        for index in range(self._cut.count):
            used, writes = self._views(member, index), []
            for value, at in member.products():
                spare = None if index or value in self._whole else value  # no value may be left without a maker
                if at < member.operand_count:
                    writes.append((used[at].value, editor.next_value(used[at].value, spare)))
                else:
                    used[at] = editor.new_view(used[at], value, spare)
                self._tiles[value, index] = writes[-1][1] if at < member.operand_count else used[at].value
            yield index, self._tile(member, index, operator.target, member.call_on(used), *writes)
            for value, at in member.products():
                if value in filling:
                    rule = Tile(member.axes[at], index, self._cut.count, self._cut.even, own_storage=False)
                    into = derived(member.views[at]._replace(value=filling[value]), rule)
                    filling[value] = value if index == self._cut.count - 1 else editor.next_value(value)
                    call = KernelCall((into, used[at]._replace(value=self._tiles[value, index])), results=(None,))
                    write = into.value, filling[value]
                    yield index, kernel_like(operator, f"copy{at}.{index}", "aten.copy_.default", call, write)

    def _into_rows(self, member: Member) -> Iterator[_Placed]:
        """Each tile writes its own rows of a tensor that stays whole."""
        ((old, final),) = member.operator.writes
        for index in range(self._cut.count):
            used, new = (
                self._views(member, index),
                final if index == self._cut.count - 1 else self._editor.next_value(old),
            )
            used[member.written_at] = used[member.written_at]._replace(value=old)
            yield index, self._tile(member, index, member.operator.target, member.call_on(used), (old, new))
            old = new

    def sums(self, member: Member) -> Iterator[_Placed]:
        """Each total is kept in float32 at least.

        A large total is kept in blocks of rows, so that it need not exist beside all of its rounded copy.
        """
        whole, *_ = results = member.views[member.operand_count :]
        is_narrow = member.operator.target == "aten.mm.default" and whole.layout.item_bytes < 4
        if (
            not is_narrow
            or whole.layout.span_bytes < LARGE_TOTAL_BYTES
            or not can_cut(whole.layout.shape[0], _BLOCKS, False)
        ):
            yield from self._sum(member, results)
            return
        blocks = []
        for at in range(_BLOCKS):
            rows = Tile((0,), at, _BLOCKS, even=False, own_storage=False)
            blocks.append(self._editor.new_view(derived(whole, replace(rows, own_storage=True)), whole.value))
            part = replace(
                member.operator, name=f"{member.operator.name}/block{at}", flops=member.operator.flops // _BLOCKS
            )
            yield from self._sum(replace(member, operator=part), blocks[-1:], rows)
        joining = KernelCall((tuple(blocks),), (), (whole,))
        yield self._cut.count - 1, kernel_like(member.operator, "join", "aten.cat.default", joining)

    def _sum(self, member: Member, results: Sequence[View], rows: Tile | None = None) -> Iterator[_Placed]:
        editor, operator, last = self._editor, member.operator, self._cut.count - 1
        totals = [self._first_total(result) for result in results]
        is_wide = results[0].layout.dtype == totals[0].layout.dtype
        adds_in_place = operator.target == "aten.mm.default" and (is_wide or results[0].layout.device != "cpu")
        for index in range(self._cut.count):
            operands, before = self._views(member, index)[: member.operand_count], list(totals)
            operands[0] = derived(operands[0], rows) if rows else operands[0]
            for at, (result, total) in enumerate(zip(results, before, strict=True)) if index else ():
                is_final = index == last and result.layout == total.layout
                totals[at] = total._replace(value=result.value if is_final else editor.next_value(total.value))
            writes = [(old.value, new.value) for old, new in zip(before, totals, strict=True) if index]
            if adds_in_place:
                yield index, self._tile(member, index, *_product_into(before[0], operands, index, is_wide), *writes)
                continue
            parts = [editor.new_view(result, result.value) for result in results]
            yield index, self._tile(member, index, operator.target, member.call_on([*operands, *parts]))
            for at, (part, total) in enumerate(zip(parts, before, strict=True)):
                target, call = (
                    ("aten.add_.Tensor", KernelCall((total, part), (), (None,))) if index else _cast(part, total)
                )
                yield index, kernel_like(operator, f"add{at}.{index}", target, call, *writes[at : at + 1])
        for at, (result, total) in enumerate(zip(results, totals, strict=True)):
            if result.layout != total.layout:
                yield last, kernel_like(operator, f"round{at}.{last}", *_cast(total, result))

    def _first_total(self, result: View) -> View:
        if result.layout.item_bytes >= 4:
            return result._replace(value=self._editor.next_value(result.value))
        return self._editor.new_view(result._replace(layout=result.layout._replace(dtype="float32")), result.value)


def _cast(source: View, result: View) -> tuple[str, KernelCall]:
    return "aten._to_copy.default", KernelCall(
        (source,), (("dtype", Constant("torch", result.layout.dtype)),), (result,)
    )


def _product_into(total: View, operands: Sequence[View], index: int, is_wide: bool) -> tuple[str, KernelCall]:
    """Only a GPU has products of 16-bit operands with a float32 result."""
    given: tuple[Any, ...] = (*operands,) if is_wide else (*operands, Constant("torch", "float32"))
    if not index:
        return "aten.mm.default" if is_wide else "aten.mm.dtype", KernelCall(given, (), (total,))
    options = () if is_wide else (("out", total),)
    return "aten.addmm_.default" if is_wide else "aten.addmm.dtype_out", KernelCall((total, *given), options, (None,))


def _tile_by_tile(graph: Graph, places: dict[str | int, Place]) -> list[str | int]:
    """Tiles are put off, and so is all that needs them, until a later tile needs that in turn. O(operators + reads)."""
    order: list[int] = []
    tiles: dict[int, int] = {}
    blocked: dict[int, None] = {}
    readers, current, latest_draw = defaultdict[int, list[int]](list), None, list[int]()

    def flush() -> None:
        order.extend([*sorted(tiles, key=tiles.__getitem__), *blocked])
        tiles.clear()
        blocked.clear()

    for at, operator in enumerate(graph.operators):
        needs = [*operator.after, *(graph.producers.get(value, -1) for value in operator.reads)]
        needs += [reader for old, _ in operator.writes for reader in readers[old]] + latest_draw * operator.random
        latest_draw = [at] if operator.random else latest_draw
        for value in operator.reads:
            readers[value].append(at)
        if place := places.get(operator.name):
            if place[0] != current or any(need in blocked or tiles.get(need, 0) > place[1] for need in needs):
                flush()
            current, tiles[at] = place
        elif (operator.once and tiles) or any(
            need in blocked or need in tiles for need in needs
        ):  # updates stay together
            blocked[at] = None
        else:
            order.append(at)
    flush()
    return [graph.operators[at].name for at in order]
