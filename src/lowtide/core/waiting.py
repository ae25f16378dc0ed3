"""When a GPU waits for the host, which queues a plan's instructions in turn: none starts before it is queued.

Operators' times are the device's own. Costs that have no launch times, such as the CPU's, never wait.
"""

from collections.abc import Sequence
from dataclasses import replace

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Action, Instruction, Plan
from lowtide.core.simulate import added_s, run_instructions

_BISECTIONS = 20


def waiting_s(graph: Graph, costs: Costs, instructions: Sequence[Instruction]) -> float:
    """How long the device is idle, in a step that begins with an empty queue. O(instructions)."""
    if not any(cost.launch_s for cost in costs.operators):
        return 0.0
    host_s = busy_s = idle_s = 0.0
    ran: set[int] = set()
    for instruction, extra_s in zip(instructions, added_s(graph, costs, instructions), strict=True):
        if instruction.action is Action.RUN:
            cost, is_first = costs.operators[instruction.index], instruction.index not in ran
            host_s += cost.launch_s + is_first * costs.python_s / len(costs.operators)
            idle_s = max(idle_s, host_s - busy_s)
            busy_s += is_first * cost.time_s
            ran.add(instruction.index)
        busy_s += extra_s
    return idle_s


def with_waiting(graph: Graph, costs: Costs, plan: Plan) -> Plan:
    """Its times as a clock on the wall would show them."""
    eager = run_instructions(costs, range(len(graph.operators)))
    return replace(
        plan,
        time_s=plan.time_s + waiting_s(graph, costs, plan.instructions),
        eager_time_s=plan.eager_time_s + waiting_s(graph, costs, eager),
    )


def charged(graph: Graph, costs: Costs) -> Costs:
    """For solvers, which add times up: the waiting in eager's order is charged to the operators that are quick.

    Each then costs at least one and the same share of its launch, and repeating a tiny one is no longer free.
    """
    wanted_s = costs.total_s + waiting_s(graph, costs, run_instructions(costs, range(len(graph.operators))))
    if wanted_s == costs.total_s:
        return costs
    low, high = 0.0, wanted_s / sum(cost.launch_s for cost in costs.operators)
    for _ in range(_BISECTIONS):
        share = (low + high) / 2
        total_s = sum(max(cost.time_s, share * cost.launch_s) for cost in costs.operators)
        low, high = (share, high) if total_s < wanted_s else (low, share)
    operators = (replace(cost, time_s=max(cost.time_s, high * cost.launch_s), launch_s=0.0) for cost in costs.operators)
    return replace(costs, operators=tuple(operators), python_s=0.0)
