"""Every valid order of a small graph, found by replaying it, and scored by the shared simulator."""

from lowtide.core.simulate import blocks, live_bytes, run_instructions


def all_orders(graph):
    def extend(order, resident):
        left = [index for index in range(len(graph.operators)) if index not in order]
        if not left:
            yield order
        for index in left:
            operator = graph.operators[index]
            destroyed = {old for old, _ in operator.writes}
            waits = any(later == index and earlier in left for earlier, later in graph.first_run_order)
            if not waits and resident >= set(operator.reads):
                yield from extend((*order, index), resident - destroyed | set(operator.results))

    return list(extend((), set(graph.initial)))


def memory(graph, costs, order):
    """Live bytes before the step, at each operator, and after it."""
    return live_bytes(blocks(graph, run_instructions(costs, order)), len(order))


def lowest_peak(graph, costs):
    return min(max(memory(graph, costs, order)) for order in all_orders(graph))
