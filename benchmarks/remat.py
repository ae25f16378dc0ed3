"""Recomputation on published graphs, on captured models, and on graphs of growing size.

    python benchmarks/remat.py public FOLDER   # node-link files, named as in github.com/haoming-codes/moccasin
    python benchmarks/remat.py models FOLDER   # NAME.graph.json beside NAME.profile.json
    python benchmarks/remat.py scale

Every plan passes the checker. Times leave out reading files and compiling; CPU time adds up both threads.
"""

import argparse
import math
import resource
import time
from collections.abc import Sequence
from pathlib import Path

from lowtide.core.budget import Budget, format_bytes
from lowtide.core.costs import Cost, Costs
from lowtide.core.graph import Graph, Operator, Role, Storage
from lowtide.core.plan import Plan
from lowtide.core.simulate import eager_plan
from lowtide.formats.files import read_costs, read_graph
from lowtide.formats.nodelink import read_problem
from lowtide.solve.budgets import make_plan
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Levers, Search
from lowtide.solve.tradeoff import bounded

PUBLISHED = {
    "layered_100": {90: 0.0, 80: 0.3},
    "layered_500": {90: 0.03, 80: 2.3},
    "fcn8_train": {90: 0.0, 80: 0.1, 70: 3.0},
    "resnet50_train": {90: 0.1, 80: 0.3, 70: 0.8},
}
"""Percent of time added: the best of Checkmate, Moccasin and FastSA in Table 1 of Imanishi et al. (NeurIPS 2023)."""
PERCENTS = 90, 80, 70
SHARES = 0.5, 0.25
SCALES = 1_000, 10_000, 100_000


def timed(graph: Graph, costs: Costs, budget_bytes: int, timeout_s: float) -> tuple[Plan | None, str]:
    """The plan, if one fits, and table cells for the wall and CPU time."""
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    plan = make_plan(graph, costs, Budget(size_bytes=budget_bytes), Limits.after(timeout_s))
    return (
        plan if plan.promise_bytes <= budget_bytes else None,
        f"{time.perf_counter() - wall_s:.1f} | {time.process_time() - cpu_s:.1f}",
    )


def added(plan: Plan | None) -> str:
    return f"{100 * plan.overhead:.2f}" if plan else "no fit"


def header(*columns: str) -> None:
    print(f"| {' | '.join(columns)} | Wall s | CPU s |\n{'|---' * (len(columns) + 2)}|")


def public(folder: Path, timeout_s: float) -> None:
    header("Graph", "Budget %", "Added time %", "Published")
    for path in sorted(folder.glob("*.json")):
        graph, costs = read_problem(path)
        if costs is None:
            continue
        baseline_bytes = eager_plan(graph, costs).eager_peak_bytes
        for percent in PERCENTS:
            plan, took = timed(graph, costs, -(-baseline_bytes * percent // 100), timeout_s)
            record = PUBLISHED.get(path.stem, {}).get(percent, "none")
            print(f"| {path.stem} | {percent} | {added(plan)} | {record} | {took} |", flush=True)


def models(folder: Path, timeout_s: float) -> None:
    """Budgets of state and inputs plus a share of the rest of eager's peak, where the largest operator allows it."""
    header("Model", "Costs", "Share", "Added time %", "Bound %")
    ratios: dict[float, list[float]] = {share: [] for share in SHARES}
    for path in sorted(folder.rglob("*.graph.json")):
        graph, name = read_graph(path), path.name.removesuffix(".graph.json")
        costs = read_costs(path.with_name(f"{name}.profile.json"), graph)
        search = Search(graph, costs, Levers())
        rest_bytes = eager_plan(graph, costs).eager_peak_bytes - graph.resident_bytes
        for share in SHARES:
            budget_bytes = graph.resident_bytes + int(share * rest_bytes)
            if budget_bytes < search.floor.size_bytes:
                continue
            plan, took = timed(graph, costs, budget_bytes, timeout_s)
            bound = ""
            if plan:
                ratios[share].append(1 + plan.overhead)
                solves = [solve for solve in plan.solves if solve.problem == "remat"]
                bound_s = solves and bounded(search, plan, solves[-1], budget_bytes, Limits.after(10, "highs")).bound
                bound = f"{100 * (bound_s or 0) / costs.total_s:.2f}"
            print(f"| {name} | {costs.basis} | {share} | {added(plan)} | {bound} | {took} |", flush=True)
    for share, found in ratios.items():
        if found:
            mean = math.prod(found) ** (1 / len(found))
            print(f"\nShare {share}: {100 * (mean - 1):.1f}% more time, the geometric mean of {len(found)} plans")


def residual_network(operator_count: int) -> tuple[Graph, Costs]:
    """Training of residual blocks with uneven widths: linear, in-place activation, linear, add."""
    storages: list[Storage] = []
    values: list[int] = []
    operators: list[Operator] = []
    costs: list[Cost] = []

    def new(size_bytes: int, role: Role = Role.ACTIVATION) -> int:
        storages.append(Storage(size_bytes, role))
        values.append(len(storages) - 1)
        return len(values) - 1

    def run(time_s: float, reads: Sequence[int], size_bytes: int | None, once: bool = False) -> int:
        """With no size, it writes its first input in place."""
        if size_bytes is None:
            values.append(values[reads[0]])
            operator = Operator(len(operators), tuple(reads), writes=((reads[0], len(values) - 1),), once=once)
        else:
            operator = Operator(len(operators), tuple(reads), (new(size_bytes),))
        operators.append(operator)
        costs.append(Cost(time_s))
        return operator.results[0]

    width_bytes, weight_bytes = 2**20, 2**14
    outputs = [flowing := new(width_bytes, Role.INPUT)]
    saved = []
    for block in range(operator_count // 12):
        scale, first, second = 1 + block * 7 % 4, new(weight_bytes, Role.PARAMETER), new(weight_bytes, Role.PARAMETER)
        hidden = run(0.1 * scale, [run(scale, [flowing, first], scale * width_bytes)], None)
        saved.append((scale, first, second, flowing, hidden))
        flowing = run(0.1, [run(scale, [hidden, second], width_bytes), flowing], width_bytes)
    gradients = []
    for scale, first, second, given, hidden in reversed(saved):
        gradients.append((second, run(scale, [flowing, hidden], weight_bytes)))
        inner = run(0.1 * scale, [run(scale, [flowing, second], scale * width_bytes), hidden], None)
        gradients.append((first, run(scale, [inner, given], weight_bytes)))
        flowing = run(0.1, [run(scale, [inner, first], width_bytes), flowing], width_bytes)
    outputs += [run(0.01, pair, None, once=True) for pair in gradients]
    graph = Graph(tuple(storages), tuple(values), tuple(operators), tuple(outputs))
    return graph, Costs(graph.digest, tuple(costs))


def scale(timeout_s: float) -> None:
    """Half of eager's peak. Memory is the rise of the process's peak resident size on Linux, graph included."""
    header("Operators", "Added time %", "Memory")
    before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for operator_count in SCALES:
        graph, costs = residual_network(operator_count)
        plan, took = timed(graph, costs, eager_plan(graph, costs).eager_peak_bytes // 2, timeout_s)
        rise_bytes = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib)
        print(f"| {len(graph.operators):,} | {added(plan)} | {format_bytes(rise_bytes)} | {took} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("public", "models", "scale"))
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--timeout", type=float, help="seconds for each plan: 30, or 300 for scale")
    options = parser.parse_args()
    if options.part != "scale" and not (options.folder and options.folder.is_dir()):
        parser.error(f"{options.part} needs the folder that holds the graphs")
    make_plan(*residual_network(60), Budget(lowest=True), Limits.after(30))  # compiles or loads the kernels
    if options.part == "scale":
        scale(options.timeout or 300)
    else:
        (public if options.part == "public" else models)(options.folder, options.timeout or 30)


if __name__ == "__main__":
    main()
