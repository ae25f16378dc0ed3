"""Minimum cuts by Dinic's maximum flow (1970), exact in int64. O(nodes² × arcs) at worst, and a few sweeps here.

Node 0 is the source and node 1 the sink. Arcs come in pairs: arc `a ^ 1` is the reverse of arc `a`.
"""

from typing import NamedTuple

import numpy as np

from lowtide.compiled import kernel
from lowtide.solve.order.effort import Effort
from lowtide.solve.order.problem import Ints

SOURCE, SINK = 0, 1
END = -1


class Network(NamedTuple):
    first_arc: Ints
    """Of each node, or END."""
    next_arc: Ints
    head: Ints
    room: Ints
    """The capacity that the flow has not used."""


def source_side(node_count: int, arcs: Ints, preferred: Ints, effort: Effort) -> Ints | None:
    """A minimum cut of `arcs`, which are rows (tail, head, capacity); None if the effort runs out first.

    Nodes on the source side are nonzero. Of all minimum cuts, it has the most `preferred` nodes, then fewest others.
    """
    network = Network(
        np.full(node_count, END, np.int64),
        np.empty(2 * len(arcs), np.int64),
        arcs[:, 1::-1].flatten(),
        np.zeros(2 * len(arcs), np.int64),
    )
    network.room[::2] = arcs[:, 2]
    _link(network)
    while (depth := _depths(network, np.array([SOURCE]), 0))[SINK]:
        if effort.spent:
            return None
        effort.charge(node_count + len(arcs) + _saturate(network, depth), calls=0)
    drains = _depths(network, np.array([SINK]), 1)
    return _depths(network, np.append(preferred[drains[preferred] == 0], SOURCE), 0)


@kernel
def _link(network: Network) -> None:
    for arc in range(len(network.head)):
        tail = network.head[arc ^ 1]
        network.next_arc[arc] = network.first_arc[tail]
        network.first_arc[tail] = arc


@kernel
def _depths(network: Network, roots: Ints, backward: int) -> Ints:
    """One more than each node's distance from the roots (or to them) along arcs with room; 0 if there is no path."""
    first_arc, next_arc, head, room = network
    depth, queue = np.empty(len(first_arc), np.int64), np.empty(len(first_arc), np.int64)
    for node in range(len(depth)):
        depth[node] = 0
    taken = queued = 0
    for root in roots:
        depth[root], queue[queued] = 1, root
        queued += 1
    while taken < queued:
        node = queue[taken]
        taken += 1
        arc = first_arc[node]
        while arc != END:
            if room[arc ^ backward] and not depth[head[arc]]:
                depth[head[arc]], queue[queued] = depth[node] + 1, head[arc]
                queued += 1
            arc = next_arc[arc]
    return depth


@kernel
def _saturate(network: Network, depth: Ints) -> int:
    """Fill every path that goes one level down at each arc, or straight to the sink. Returns the work done."""
    first_arc, next_arc, head, room = network
    untried, path = np.empty(len(depth), np.int64), np.empty(len(depth), np.int64)
    for node in range(len(depth)):
        untried[node] = first_arc[node]
    length = work = 0
    while True:
        node = head[path[length - 1]] if length else SOURCE
        arc = untried[node]
        if node == SINK:
            narrowest = 0
            for step in range(length):
                if room[path[step]] < room[path[narrowest]]:
                    narrowest = step
            amount = room[path[narrowest]]
            for step in range(length):
                room[path[step]] -= amount
                room[path[step] ^ 1] += amount
            work += length
            length = narrowest
        elif arc == END:
            if node == SOURCE:
                return work
            depth[node] = 0
            length -= 1
        elif room[arc] and (head[arc] == SINK or depth[head[arc]] == depth[node] + 1):
            path[length] = arc
            length += 1
        else:
            untried[node] = next_arc[arc]
