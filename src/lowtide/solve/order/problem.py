"""The ordering problem as flat int64 arrays: precedences between operators, and the storages that they make and free.

Every topological order of a `Problem` is a valid plan, and every valid plan that runs each operator once is one.
A storage lives from its maker through the last of its *users*, the operators that need its final version. Readers of
earlier versions precede the in-place writer, so they never decide when it dies.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowtide.core.costs import Costs
from lowtide.core.errors import InputError
from lowtide.core.graph import Graph

Ints = NDArray[np.int64]
NONE = -1
UNLIMITED = 2**62
"""Above any sum of sizes."""


class Problem(NamedTuple):
    """Each `x_start` holds, for operator i, the range `x_start[i]:x_start[i + 1]` of `x`."""

    earlier_start: Ints
    earlier: Ints
    later_start: Ints
    later: Ints
    uses_start: Ints
    uses: Ints
    """The storages that die once this operator and their other users have run."""
    makes_start: Ints
    makes: Ints
    """The storages that it makes and that die within the step."""
    made_bytes: Ints
    """All that it makes, whether or not that outlasts the step."""
    workspace_bytes: Ints
    donor: Ints
    """The storage whose bytes its result takes if it is the last user, or NONE."""
    size_bytes: Ints
    maker: Ints
    start_bytes: int
    """Live just before the first operator, once initial values that nothing needs are gone."""
    edge_bytes: int
    """Live before or after the whole step, whichever is more. No order changes it."""


def build(graph: Graph, costs: Costs) -> Problem:
    """O(operators + reads), and a sort of the precedences."""
    sizes = [storage.size_bytes for storage in graph.storages]
    workspaces = [cost.workspace_bytes for cost in costs.operators]
    if sum(sizes) + max(workspaces, default=0) >= UNLIMITED // 2:
        raise InputError(f"the graph's sizes add up to {sum(sizes):,} bytes; the limit is 2**61")
    homes, producers = graph.values, graph.producers
    destroyers = {old: index for index, operator in enumerate(graph.operators) for old, _ in operator.writes}
    outputs = set(graph.outputs)
    read = {value for operator in graph.operators for value in operator.reads}
    lasting = {homes[value] for value in outputs}

    pairs = list(graph.first_run_order)
    uses, makes, made_bytes, donors = [], [], [], []
    maker = [NONE] * len(sizes)
    for index, operator in enumerate(graph.operators):
        pairs += [(producers[value], index) for value in operator.reads if value in producers]
        pairs += [(index, destroyers[value]) for value in operator.reads if destroyers.get(value, index) != index]
        needed = chain(operator.reads, (value for value in operator.results if value not in read))
        final = [value for value in needed if value not in destroyers and value not in outputs]
        uses.append([homes[value] for value in final])
        makes.append([homes[value] for value in operator.makes if homes[value] not in lasting])
        made_bytes.append(sum(sizes[homes[value]] for value in operator.makes))
        donor = operator.overwrites
        donors.append(homes[donor] if donor is not None and donor in final else NONE)
        for value in operator.makes:
            maker[homes[value]] = index

    initial_bytes = sum(sizes[storage] for storage in graph.held_storages)
    return Problem(
        *_precedences(_ints(pairs).reshape(-1, 2), len(graph.operators)),
        *_rows(uses),
        *_rows(makes),
        made_bytes=_ints(made_bytes),
        workspace_bytes=_ints(workspaces),
        donor=_ints(donors),
        size_bytes=_ints(sizes),
        maker=_ints(maker),
        start_bytes=sum(sizes[homes[value]] for value in graph.initial if value in read or value in outputs),
        edge_bytes=max(initial_bytes, sum(sizes[storage] for storage in lasting)),
    )


def constrained(problem: Problem, pairs: Sequence[tuple[int, int]]) -> Problem:
    """The same problem, where the first operator of each pair must also precede the second."""
    count = len(problem.donor)
    known = np.column_stack((np.repeat(np.arange(count), np.diff(problem.later_start)), problem.later))
    earlier_start, earlier, later_start, later = _precedences(np.vstack((known, _ints(pairs).reshape(-1, 2))), count)
    return problem._replace(earlier_start=earlier_start, earlier=earlier, later_start=later_start, later=later)


def _ints(items: Sequence[object]) -> Ints:
    return np.array(items, dtype=np.int64)


def _rows(rows: list[list[int]]) -> tuple[Ints, Ints]:
    return np.cumsum(_ints([0, *map(len, rows)])), _ints(list(chain.from_iterable(rows)))


def _precedences(pairs: Ints, count: int) -> tuple[Ints, Ints, Ints, Ints]:
    def grouped(rows: Ints, members: Ints) -> tuple[Ints, Ints]:
        keys = np.sort(rows * count + members)
        keys = keys[np.diff(keys, prepend=NONE) != 0]
        return np.searchsorted(keys, np.arange(count + 1) * count), keys % max(count, 1)

    return (*grouped(pairs[:, 1], pairs[:, 0]), *grouped(pairs[:, 0], pairs[:, 1]))
