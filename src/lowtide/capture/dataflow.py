"""What depends on what along one path, and which work may run before the path is certain.

The Python may leave a path at any node, and the right plan then starts from the beginning. That is sound while every
tensor from outside still has the content that the path's nodes read. A write to one is *harmless* if nothing has read
the content that it destroys: the new plan only has to skip it. Any other such write *commits*, and waits for the end.
"""

from collections.abc import Container, Iterable

from lowtide.capture.paths import Node
from lowtide.core.graph import Phase


class Dataflow:
    """Nodes are named by position. Adding one takes time in proportion to its operands."""

    def __init__(self) -> None:
        self.nodes: dict[int, Node] = {}
        self.commits: set[int] = set()
        self.versioned_statistics: set[int] = set()
        """Batch norms whose running statistics count as written, since something else has used them."""
        self.makers: dict[int, int] = {}
        self.written: set[int] = set()
        self.modules: dict[int, str] = {}
        """By autograd node."""
        self._needs: dict[int, set[int]] = {}
        self._last_writer: dict[int, int] = {}
        self._read: set[int] = set()
        """Storages whose present content has been read; for those from outside, any content."""
        self._not_only_statistics: set[int] = set()
        self._destroying: set[int] = set()

    def extend_to(self, node: Node) -> "Dataflow":
        for each in node.path(after=len(self.nodes)):
            self._add(each)
        return self

    def _add(self, node: Node) -> None:
        at, writes, statistics = node.position, set(node.writes), set(node.statistics)
        self.nodes[at] = node
        if node.phase is Phase.FORWARD:
            self.modules.setdefault(node.autograd_node, node.module)
        if any(number in self.makers or number in self._not_only_statistics for number in statistics):
            self.versioned_statistics.add(at)
            writes, statistics = writes | statistics, set()
        self._needs[at] = {self._last_writer[number] for number in node.reads if number in self._last_writer}
        outside = {number for number in writes if number not in self.makers}
        if writes & self._read:
            self._destroying.add(at)
        if node.has_effects or (outside and (node.makes or outside != writes or outside & self._read)):
            self.commits.add(at)
        self._read -= writes - outside
        self._read.update(number for number in node.reads if number not in writes)
        self._not_only_statistics.update(number for number in node.reads if number not in statistics)
        self.written |= writes | statistics
        self.makers.update(dict.fromkeys(node.makes, at))
        self._last_writer.update(dict.fromkeys([*writes, *statistics, *node.makes], at))

    def needed_for(self, numbers: Iterable[int], known: Container[int] = ()) -> list[Node]:
        """The nodes behind these storages' present content, in order. `known` nodes need not run."""
        found, waiting = set[int](), [self._last_writer[n] for n in numbers if n in self._last_writer]
        while waiting:
            if (at := waiting.pop()) not in found and at not in known:
                found.add(at)
                waiting += self._needs[at]
        return [self.nodes[at] for at in sorted(found)]

    def can_run_early(self, nodes: Iterable[Node]) -> bool:
        """Whether these nodes, which need no others, can all run before the first that commits."""
        first = min(self.commits, default=len(self.nodes) + 1)
        late = [node.position for node in nodes if node.position >= first]
        return self.commits.isdisjoint(late) and self._destroying.isdisjoint(late)

    def outside_of(self, nodes: Iterable[Node]) -> set[int]:
        return {number for node in nodes for number in node.reads if number not in self.makers}
