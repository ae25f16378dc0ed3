"""Whether a program's fused runs suit the present call: each must have the same form, and the same fixed numbers."""

from collections.abc import Hashable, Sequence

import numpy as np

from lowtide.capture.builder import Links
from lowtide.capture.segment import Segment
from lowtide.capture.sizes import Sizes
from lowtide.capture.trail import COEFFICIENTS
from lowtide.core.graph import Fusion, Graph
from lowtide.fusion.forms import run_of
from lowtide.fusion.members import can_fuse, fixed_numbers
from lowtide.ir.calls import views
from lowtide.rewrite.fusion import Parts, parts_of
from lowtide.runtime.tiles import resized

_MAX_KNOWN = 4096


class FusionGuard:
    def __init__(self, apart: Graph, fusions: Sequence[Fusion], links: Links, segment: Segment) -> None:
        """`apart` is the graph before its runs were fused."""
        kinds: dict[Hashable, tuple[Parts, str | None]] = {}
        self._runs: list[tuple[list[int], int]] = []
        """The positions of each one's members, and its kind. Equal layers share a kind, so one test serves them all."""
        fixed: set[int] = set()
        places: dict[Hashable, int] = {}
        for parts in parts_of(apart, fusions):
            key = (form := _form(parts)), *(view.slot for member in parts.members for view in views(member.call))
            kinds.setdefault(key, (parts, form))
            self._runs.append((list(map(links.position, parts.members)), places.setdefault(key, len(places))))
            fixed.update(links.position(member) for member in parts.members if fixed_numbers(member))
        self._kinds, self._verdicts = list(kinds.values()), dict[Hashable, bool]()
        self._admitted: list[Sizes] = []
        self._fixed = np.array(sorted(fixed), np.int32)
        self._numbers = [repr(segment.coefficients_at(at)) for at in self._fixed]
        self._checked: tuple[object, bytes] = None, b""

    def admits(self, segment: Segment) -> bool:
        """It may be that of a call that has not ended."""
        sizes, table = segment.collect_sizes(), segment.paths.sizes
        ids = segment.trail.rows[self._fixed[self._fixed < len(sizes)], COEFFICIENTS]
        if table is not self._checked[0] or not self._checked[1].startswith(ids.tobytes()):
            if any(repr(table.coefficients[at]) != own for at, own in zip(ids, self._numbers, strict=False)):
                return False
            self._checked = table, ids.tobytes()
        if sizes == self._admitted[: len(sizes)]:
            return True
        if len(self._verdicts) > _MAX_KNOWN:
            self._verdicts.clear()
        for positions, kind in self._runs:
            if max(positions) < len(sizes) and not self._keeps_form(kind, tuple([sizes[at] for at in positions])):
                return False
        self._admitted = list(sizes)
        return True

    def _keeps_form(self, kind: int, sizes: tuple[Sizes, ...]) -> bool:
        if (kind, sizes) not in self._verdicts:
            parts, form = self._kinds[kind]
            members = [resized(member, own) for member, own in zip(parts.members, sizes, strict=True)]
            self._verdicts[kind, sizes] = all(map(can_fuse, members)) and _form(Parts(members, parts.needed)) == form
        return self._verdicts[kind, sizes]


def _form(parts: Parts) -> str | None:
    run = run_of(*parts)
    return run and run.call.args[0]
