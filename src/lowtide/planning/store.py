"""Profiles and plans on disk, so that the next process neither measures nor solves again.

It is only a cache: an entry that cannot be read or does not pass the checker is made again, and a folder that cannot
be written is done without.
"""

import hashlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from lowtide.core.check import check
from lowtide.core.costs import Costs
from lowtide.core.errors import LowtideError
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan
from lowtide.device.find import require_device
from lowtide.formats import files
from lowtide.formats.records import from_json
from lowtide.ir import switches
from lowtide.ir.calls import cost_key
from lowtide.planning.request import PlanRequest
from lowtide.solve.homes import homed

MAX_FILES, MAX_IN_MEMORY = 300, 32
Kept = TypeVar("Kept")


class Entry:
    """What is stored for one graph on this machine. Plans are filed under what was asked for."""

    def __init__(self, graph: Graph, *settings: object) -> None:
        kernels = [cost_key(operator.target, operator.call) for operator in graph.operators]
        self._graph = graph
        self.machine = require_device(graph.device).hardware(), switches.current()
        self.tunes_kernels = graph.device != "cpu" and any(switches.is_tuned(o.target, o.call) for o in graph.operators)
        """cuDNN picks its kernels by timing them, anew in each process, and their workspaces differ."""
        self.key = digest(graph.digest, kernels, self.machine, _own_code(), settings)

    def costs(self) -> Costs | None:
        with suppress(LowtideError):
            return files.read_costs(self._path("profile"), self._graph)
        return None

    def plan(self, costs: Costs, key: str) -> Plan | None:
        with suppress(LowtideError):
            plan = files.read_plan(self._path(f"{key}.plan"), self._graph)
            check(self._graph, plan, homed(self._graph, costs, plan.homes)[1])
            return plan
        return None

    def tile_bytes(self, request: PlanRequest) -> int | None:
        with suppress(LowtideError):
            return from_json(int, files.read_json(self._path(f"{digest(request)}.tiles")))
        return None

    def save_tile_bytes(self, request: PlanRequest, tile_bytes: int) -> None:
        with self._writing():
            files.write_text(self._path(f"{digest(request)}.tiles"), str(tile_bytes))

    def save_costs(self, costs: Costs) -> None:
        with self._writing():
            files.write_costs(self._path("profile"), costs)

    def save_plan(self, costs: Costs, key: str, plan: Plan) -> None:
        with self._writing():
            files.write_plan(self._path(f"{key}.plan"), self._graph, costs, plan)

    def _path(self, kind: str) -> Path:
        return files.cache_folder("plans") / f"{self.key}.{kind}.json"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with suppress(LowtideError, OSError):
            yield
            stored = sorted(files.cache_folder("plans").glob("*.json"), key=lambda path: path.stat().st_mtime)
            for path in stored[:-MAX_FILES]:
                path.unlink()


def keep_latest(latest: dict[Any, Kept], key: Hashable, item: Kept, most: int = MAX_IN_MEMORY) -> Kept:
    latest[key] = item
    if len(latest) > most:
        del latest[next(iter(latest))]
    return item


@cache
def _own_code() -> str:
    """Entries are not shared between versions of lowtide, which may measure or solve better."""
    return digest([path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py"))])


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
