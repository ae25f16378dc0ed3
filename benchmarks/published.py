"""Sets the saving from reordering beside MODeL's, with the variants that show where a difference comes from.

It reads the table of a run. Peaks are simulated. Each cell is the percent of eager's peak saved at batch 1 / 32.
"""

import argparse
from dataclasses import replace

import pandas as pd

from lowtide.core.costs import estimate
from lowtide.core.graph import Graph, Phase
from lowtide.core.plan import Plan
from lowtide.core.simulate import eager_plan, run_instructions, with_instructions
from lowtide.report.published import published
from lowtide.solve.limits import Limits
from lowtide.solve.order import reorder
from lowtide.zoo.load import load
from lowtide.zoo.spec import choose

_TWO_WORDS = 4
"""Tokens, with the marks for the start and the end."""


def saving(plan: Plan) -> float:
    return 1 - plan.peak_bytes / plan.eager_peak_bytes


def best(graph: Graph) -> float:
    return saving(reorder(graph, estimate(graph), Limits.after(30)))


def early_updates(graph: Graph) -> float:
    """Eager's order with each update as early as it can be, and no result written over an input."""
    graph = replace(graph, operators=tuple(replace(each, overwrites=None) for each in graph.operators))
    last_use, places = {}, []
    for at, operator in enumerate(graph.operators):
        if operator.phase is Phase.UPDATE:
            places.append((max(last_use.get(value, -1) for value in operator.reads), at))
        else:
            places.append((at, at))
            last_use |= dict.fromkeys((*operator.reads, *operator.results), at)
    costs = estimate(graph)
    instructions = run_instructions(costs, [at for _, at in sorted(places)])
    return saving(with_instructions(graph, costs, eager_plan(graph, costs), instructions))


def cells(row: dict) -> list[float | None]:
    spec, case = choose(row["model"], batch_size=row["batch_size"])
    graph = load(spec, case)
    short = best(load(spec, replace(case, seq_len=_TWO_WORDS))) if spec.transformers else None
    return [published(row)["saving"], row["node_ordering.saving"], best(graph), early_updates(graph), short]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", default="results/results.csv", help="such as docs/results.csv")
    table = pd.read_csv(parser.parse_args().csv, usecols=["model", "mode", "batch_size", "node_ordering.saving"])
    print("| Model | MODeL | lowtide | With no workspaces | Early updates alone | On two words |" + "\n|" + "---|" * 6)
    for model, rows in table.groupby("model"):
        if found := [cells(row) for row in rows.to_dict("records") if published(row)]:
            pairs = [" / ".join(f"{100 * x:.1f}" for x in pair if x is not None) for pair in zip(*found, strict=True)]
            print(f"| {model} | {' | '.join(pairs)} |", flush=True)
