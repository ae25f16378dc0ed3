"""Orders and places MODeL's models at batch 1 in two ways: by the searches alone, and by Pyomo's models alone.

    python benchmarks/methods.py [--solver glpk] [--timeout 30]

Peaks and bounds are simulated with no workspaces. Seconds are measured, for ordering and placing together.
"""

import argparse
from dataclasses import replace

from order import MIB, models_of

from lowtide.compiled import clock_s
from lowtide.core.check import check
from lowtide.core.costs import estimate
from lowtide.core.simulate import eager_peak_bytes
from lowtide.solve.address import place
from lowtide.solve.limits import Limits
from lowtide.solve.order import reorder
from lowtide.zoo.load import load
from lowtide.zoo.spec import Case, find_spec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--solver", default="glpk")
    parser.add_argument("--timeout", type=float, default=30.0)
    options = parser.parse_args()
    print(
        "| Model | Eager | Search: peak | bound | placed | s | ILP: peak | bound | placed | s |\n|---"
        + "|--:" * 9
        + "|"
    )
    methods = Limits.after(options.timeout), replace(Limits.after(options.timeout, options.solver), only_ilps=True)
    for model in models_of("paper"):
        costs = estimate(graph := load(find_spec(model), Case("train", 1)))
        cells = [eager_peak_bytes(graph, costs) / MIB]
        for limits in methods:
            started_s = clock_s()
            placed = place(graph, costs, reorder(graph, costs, limits.anew()), limits.anew())
            elapsed_s = clock_s() - started_s
            check(graph, placed, costs)
            cells += placed.peak_bytes / MIB, placed.order_bound_bytes / MIB, placed.promise_bytes / MIB, elapsed_s
        print(f"| {model} | {' | '.join(f'{cell:,.1f}' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main()
