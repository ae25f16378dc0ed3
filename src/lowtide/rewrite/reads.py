"""Orders a graph so that no plan can keep the step's Python waiting for a value for ever.

The Python stands still at a read. So nothing that it issues later may be planned before that read, and neither may an
operator that waits for the Python's end.
"""

from collections.abc import Collection
from itertools import takewhile

from lowtide.core.graph import Graph
from lowtide.ir.calls import READ
from lowtide.rewrite.editor import Editor


def order_reads(graph: Graph, commits: Collection[str], reluctant: Collection[str] = ()) -> Graph:
    if not any(operator.target == READ for operator in graph.operators):
        return graph
    graph = _reads_before(_reads_before_commits(graph, commits), reluctant)
    editor, latest = Editor(graph), None
    for index, operator in enumerate(graph.operators):
        if latest is not None and all(earlier < latest for earlier in _predecessors(graph, index)):
            editor.run_after(operator.name, graph.operators[latest].name)
        latest = index if operator.target == READ else latest
    return editor.finish()


def _reads_before_commits(graph: Graph, commits: Collection[str]) -> Graph:
    """Capture has made sure that what these reads need can move."""
    operators = graph.operators
    first = next((index for index, operator in enumerate(operators) if operator.name in commits), len(operators))
    early, waiting = set(range(first)), [index for index, each in enumerate(operators) if each.target == READ]
    while waiting:
        if (index := waiting.pop()) not in early:
            early.add(index)
            waiting += _predecessors(graph, index)
    editor = Editor(graph)
    editor.reorder([operators[index].name for index in sorted(range(len(operators)), key=lambda at: at not in early)])
    return editor.finish()


def _reads_before(graph: Graph, reluctant: Collection[str]) -> Graph:
    """Only reads move, so no tensor lives longer for it."""
    operators = graph.operators
    first = next((index for index, operator in enumerate(operators) if operator.name in reluctant), len(operators))
    reads = (index for index in range(first, len(operators)) if operators[index].target == READ)
    moved = list(takewhile(lambda index: all(at < first for at in _predecessors(graph, index)), reads))
    editor = Editor(graph)
    editor.reorder([operators[at].name for at in dict.fromkeys([*range(first), *moved, *range(first, len(operators))])])
    return editor.finish()


def _predecessors(graph: Graph, index: int) -> list[int]:
    operator = graph.operators[index]
    return [*operator.after, *(graph.producers[value] for value in operator.reads if value in graph.producers)]
