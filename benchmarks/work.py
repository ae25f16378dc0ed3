"""Sets the work that searches count beside the time that they take. On an idle machine, no ratio should be far above 1.

    python benchmarks/work.py FOLDER [--timeout 2] [--solver glpk]

FOLDER holds NAME.graph.json and NAME.profile.json, as `lowtide plan --save-graph --save-profile` stores them.
Each cell has the measured seconds, and their ratio to the counted ones.
"""

import argparse
from pathlib import Path

from lowtide.compiled import clock_s
from lowtide.core.budget import Budget
from lowtide.core.simulate import eager_peak_bytes
from lowtide.formats.files import read_costs, read_graph
from lowtide.solve.budgets import make_plan
from lowtide.solve.limits import WORK_PER_S, Limits
from lowtide.solve.remat import Levers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--timeout", type=float, default=2.0)
    parser.add_argument("--solver")
    options = parser.parse_args()
    print("| Graph | Operators | No budget | Half | Half, with spills | Lowest |\n|---" + "|--:" * 5 + "|")
    for path in sorted(options.folder.glob("*.graph.json")):
        name, graph = path.name.removesuffix(".graph.json"), read_graph(path)
        costs, cells = read_costs(path.with_name(f"{name}.profile.json"), graph), []
        half = Budget((graph.resident_bytes + eager_peak_bytes(graph, costs)) // 2)
        for budget, spill in ((Budget(), False), (half, False), (half, True), (Budget(lowest=True), False)):
            limits, started_s = Limits.after(options.timeout, options.solver), clock_s()
            make_plan(graph, costs, budget, limits, Levers(spill=spill))
            elapsed_s = clock_s() - started_s
            cells.append(f"{elapsed_s:.2f} s, {elapsed_s * WORK_PER_S / limits.account.spent:.2f}")
        print(f"| {name} | {len(graph.operators):,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
