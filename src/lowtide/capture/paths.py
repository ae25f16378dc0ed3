"""The paths that a step has taken, as a tree.

A node is one piece of work that the step's Python issued. Its calls name storages by the number that they got within
the call, in order of first use. So two calls reach the same node exactly if they issued the same work, apart from
its sizes. A node's call has those that were seen first, and `capture.sizes` has each call's own.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lowtide.capture.sizes import SizeTable
from lowtide.capture.tracker import new_tracker
from lowtide.capture.visibility import Visibility
from lowtide.core.graph import Call, Phase
from lowtide.ir.calls import Layout


class StateEntry(NamedTuple):
    """One tensor of one parameter's optimizer state."""

    key: str
    size_bytes: int
    number: int | None
    """None until the first update has made it."""
    layout: Layout | None
    """None if it is the tensor that its storage was first used with."""


class Bucket(NamedTuple):
    """What a collective's tensor is to DistributedDataParallel."""

    name: str
    eager_keeps: bool
    replaces: tuple[int, ...]
    """The gradients that eager holds for as long as the plan holds the bucket."""


@dataclass(eq=False, slots=True)
class Node:
    target: str = ""
    call: Call = field(default_factory=Call)
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    statistics: tuple[int, ...] = ()
    """A batch norm's running statistics, which it writes though no result depends on them."""
    makes: tuple[int, ...] = ()
    random: bool = False
    has_effects: bool = False
    """It does more than write its tensors, so it runs once, and only when the path is certain."""
    sent_bytes: int = 0
    """For a collective."""
    coefficients: tuple[Any, ...] = ()
    state: tuple[tuple[StateEntry, ...], ...] = ()
    """For each member of an update."""
    bucket: Bucket | None = None
    communication: str = ""
    """For a collective: equal on ranks whose calls match."""

    id: int = 0
    parent: "Node | None" = None
    position: int = 0
    """How many nodes are issued once it is. A root's is zero."""
    phase: Phase = Phase.FORWARD
    module: str = ""
    autograd_node: int = 0
    children: dict[Hashable, "Node"] = field(default_factory=dict)
    ending_reads: tuple[Hashable, ...] = ()
    """The keys of reads that end the segment here."""

    def path(self, after: int = 0) -> list["Node"]:
        """The nodes that lead here, from beyond this position."""
        found, node = [], self
        while node.position > after and node.parent is not None:
            found.append(node)
            node = node.parent
        return found[::-1]


class Paths:
    def __init__(self) -> None:
        self.tracker, self.sizes = new_tracker(), SizeTable()
        self.visibility = Visibility(self.tracker)
        self.workspaces: dict[Hashable, tuple[int, int]] = {}
        """For an operator that runs at once, and a class of sizes: the bytes of its operands, and of its workspace."""
        self.nodes: list[Node] = []
        self.gpu: int | None = None
        self._roots: dict[Hashable, Node] = {}

    def root(self, key: Hashable) -> Node:
        if key not in self._roots:
            self._roots[key] = self._numbered(Node())
        return self._roots[key]

    def add(self, parent: Node, key: Hashable, node: Node) -> Node:
        node.parent, node.position = parent, parent.position + 1
        parent.children[key] = self._numbered(node)
        return node

    def _numbered(self, node: Node) -> Node:
        node.id = len(self.nodes)
        self.nodes.append(node)
        return node

    def forget_sizes(self) -> None:
        self.tracker.forget_sizes()
        self.sizes.clear()

    def forget(self) -> None:
        self.forget_sizes()
        self.tracker.forget_paths()
        self.sizes = SizeTable()
        for node in self.nodes:
            node.children.clear()
        self.nodes, self._roots = [], {}
