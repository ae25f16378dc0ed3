"""Keeps the ranks of a sharded model at one pace, whatever else their plans do.

A rank that gathered early, or reduced late, would wait for the others, and then make them wait in turn.
"""

from lowtide.core.graph import COLLECTIVE, GATHER, Graph, Phase
from lowtide.rewrite.editor import Editor


def keep_pace(graph: Graph) -> Graph:
    """No first gather comes before its place in the forward, and no backward goes on before its reduction has begun."""
    if not graph.has_gathers:
        return graph
    editor, operators, reduction = Editor(graph), graph.operators, 0
    for at, operator in enumerate(operators):
        if operator.target == GATHER and at:
            editor.run_after(operator.name, operators[at - 1].name)
        elif operator.target == f"{COLLECTIVE}reduce_scatter":
            reduction = at
        elif reduction and operator.phase is Phase.BACKWARD:
            latest = max((graph.producers.get(value, -1) for value in operator.reads), default=-1)
            if 0 <= latest < reduction and operators[latest].phase is Phase.BACKWARD:
                editor.run_after(operator.name, operators[reduction].name)
    return editor.finish()
