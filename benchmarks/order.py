"""Orders and places every case of a suite, and holds each against the targets. Exits with 1 on a miss.

    python benchmarks/order.py [--suite paper] [--costs estimate|measure] [--solver glpk]

Peaks are simulated. Times are measured, and leave out capture and the first compilation of the kernels.
"""

import argparse
import sys
from itertools import product
from pathlib import Path

import yaml

from lowtide.compiled import clock_s
from lowtide.core.check import check
from lowtide.core.costs import estimate
from lowtide.measure.profile import ProfileSettings, profile
from lowtide.solve.address import place
from lowtide.solve.limits import Limits
from lowtide.solve.order import reorder
from lowtide.zoo.load import load
from lowtide.zoo.spec import Case, find_spec, known_specs

MAX_GAP, MAX_FRAGMENTATION, MAX_S = 0.01, 0.005, 5.0
MIB = 2**20
SUITES = Path(__file__).parent.parent / "conf" / "suite"


def models_of(suite: str) -> list[str]:
    if suite == "full":
        return list(known_specs())
    return yaml.safe_load((SUITES / f"{suite}.yaml").read_text())["defaults"][0]["override /model"]


def holds(model: str, case: Case, measure: bool, solver: str | None) -> bool:
    graph = load(find_spec(model), case)
    costs = profile(graph, ProfileSettings(repeats=1)) if measure else estimate(graph)
    started_s = clock_s()
    ordered = reorder(graph, costs, Limits.after(MAX_S, solver))
    order_s = clock_s() - started_s
    placed = place(graph, costs, ordered, Limits.after(MAX_S, solver))
    address_s = clock_s() - started_s - order_s
    check(graph, placed, costs)
    gap = 1 - ordered.order_bound_bytes / ordered.peak_bytes
    met = gap <= MAX_GAP and placed.fragmentation < MAX_FRAGMENTATION and max(order_s, address_s) < MAX_S
    print(
        f"| {model} | {case.mode} | {case.batch_size} | {len(graph.operators)} | {ordered.eager_peak_bytes / MIB:.1f} "
        f"| {ordered.peak_bytes / MIB:.1f} | {gap:.2%} | {order_s:.2f} | {placed.fragmentation:.2%} | {address_s:.2f} "
        f"| {'met' if met else 'MISSED'} |",
        flush=True,
    )
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", default="paper", choices=["full", *(path.stem for path in SUITES.glob("*.yaml"))])
    parser.add_argument("--costs", default="estimate", choices=["estimate", "measure"])
    parser.add_argument("--solver", help="a Pyomo solver; by default the searches run alone")
    options = parser.parse_args()
    print("| Model | Mode | Batch | Operators | Eager MiB | Reordered MiB | Gap | s | Fragmentation | s | Targets |")
    print("|---" * 11 + "|")
    cases = product(models_of(options.suite), ("train", "eval"), (1, 32))
    met = [holds(model, Case(mode, size), options.costs == "measure", options.solver) for model, mode, size in cases]
    print(f"\n{sum(met)} of {len(met)} cases are within {MAX_GAP:.0%} of their bound and under ", end="")
    print(f"{MAX_FRAGMENTATION:.1%} fragmentation, in under {MAX_S:.0f} s each.")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
