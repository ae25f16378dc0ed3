"""Rewrites the benchmark's tables in docs/benchmark.md from docs/results.csv.

cp results/results.csv docs/results.csv    # to publish a new run
python benchmarks/tables.py
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from lowtide.formats.files import write_text
from lowtide.report.table import failure

DOCS = Path(__file__).resolve().parents[1] / "docs"
LEVERS = {"rematerialization": "Recomputing", "spilling": "Spilling", "joint": "Both", "tiles": "Tiles and recomputing"}
MIB = 2**20

Rows = Iterator[Sequence[str]]


def plans(cases: pd.DataFrame, prefix: str) -> pd.DataFrame:
    """The columns under one prefix, for the cases that have such a plan."""
    own = cases.filter(regex=f"^{re.escape(prefix)}\\.").rename(columns=lambda name: name.removeprefix(f"{prefix}."))
    return own.dropna(subset="peak_mem_usage")


def points(cases: pd.DataFrame) -> pd.DataFrame:
    """Every point of every sweep."""
    prefixes = [name.removesuffix(".reached") for name in cases.columns if name.endswith(".reached")]
    return pd.concat(plans(cases, prefix).dropna(axis="columns", how="all") for prefix in prefixes)


def quality(cases: pd.DataFrame) -> Rows:
    swept, order_gaps = points(cases), cases["node_ordering.gap"]
    gaps = swept["fragmentation"]
    yield "Figure", "Value"
    yield (
        "Cases that failed",
        f"{sum(bool(failure(case.dropna().to_dict())) for _, case in cases.iterrows())} of {len(cases)}",
    )
    yield (
        "A reordered peak, over the proven lowest",
        f"{order_gaps.mean():.3%} on average, and {order_gaps.max():.2%} at most",
    )
    yield "Gaps in a reordered plan's arena", f"{cases['address_generation.fragmentation'].max():.1%} at most"
    yield "Points: plans that aim at one saving with one lever", f"{len(swept):,}"
    yield "Gaps in a point's arena", f"{gaps.median():.1%} at the median, and {gaps.max():.1%} at most"
    yield "Points with gaps over 5%", f"{(gaps > 0.05).sum()}"
    yield "Points whose search the timeout stopped", f"{swept['cut_short'].astype(bool).sum():,}"
    yield "Points whose added time has no lower bound but zero", f"{(swept['gap'] >= 1).sum():,}"


def runs(cases: pd.DataFrame) -> Rows:
    yield "Plans", "Run", "With eager's bits", "Peak over the promise, MiB", "Time over the predicted"
    for name, found in (("Reordered", plans(cases, "node_ordering")), ("Recomputing, spilling or both", points(cases))):
        ran = found.dropna(subset="verification")
        over_mib = (ran["verification.measured_peak_bytes"] - ran["verification.promised_peak_bytes"]) / MIB
        ratios = ran["verification.measured_time_s"] / ran["verification.predicted_time_s"]
        yield (
            name,
            f"{len(ran)}",
            f"{(ran['verification'] == 'SUCCESS').sum()}",
            f"{over_mib.median():.1f} at the median, and {over_mib.max():.1f} at most",
            f"{ratios.median():.2f} at the median, from {ratios.min():.2f} to {ratios.max():.2f}",
        )


def levers(cases: pd.DataFrame) -> Rows:
    training, savings = cases.query("mode == 'train' and batch_size == 32"), (0.25, 0.5, 0.75)
    yield "Lever", *(f"{saving:.0%} less" for saving in savings)
    for lever, name in LEVERS.items():
        met = (plans(training, f"{lever}.savings_{saving}").query("clipped == False") for saving in savings)
        yield name, *(f"{len(each)} models, for +{each['overhead'].median():.1%}" for each in met)


def models(cases: pd.DataFrame) -> Rows:
    saves = "Reordering saves, %"
    yield "Model", "Eager GiB", saves, "Recomputing", "Spilling", "Inference GiB", saves
    for model, own in cases.sort_values("batch_size").groupby("model"):
        training, inference = own.query("mode == 'train'"), own.query("mode == 'eval'")
        trades = (_traded(training.iloc[-1], lever) for lever in ("rematerialization", "spilling"))
        yield str(model), *_reordered(training), *trades, *_reordered(inference)


def _reordered(cases: pd.DataFrame) -> tuple[str, str]:
    marks = ("†" * ("estimated" in basis) for basis in cases["basis"])
    return (
        " / ".join(f"{gib:.4g}{mark}" for gib, mark in zip(cases["simulated.peak_mem_usage"], marks, strict=True)),
        " / ".join(f"{100 * saving:.1f}" for saving in cases["node_ordering.saving"]),
    )


def _traded(case: pd.Series, lever: str) -> str:
    """The deepest point that aims to save at most half."""
    heads = [f"{lever}.savings_{saving}" for saving in (0.5, 0.25, 0.1)]
    head = next(head for head in heads if pd.notna(case[f"{head}.reached"]))
    return f"{max(0, case[f'{head}.reached']):.0%} for +{case[f'{head}.overhead']:.1%}"


def markdown(rows: Iterable[Sequence[str]]) -> str:
    header, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))


def refreshed(page: str, cases: pd.DataFrame) -> str:
    """Each table of the page that follows a comment `<!-- results.csv: NAME -->`, made anew."""
    tables = {table.__name__: table for table in (quality, runs, levers, models)}
    marked = r"(<!-- results\.csv: (\w+) -->\n\n)(?:\|.*\n)+"
    return re.sub(marked, lambda found: found[1] + markdown(tables[found[2]](cases)), page)


if __name__ == "__main__":
    path = DOCS / "benchmark.md"
    write_text(path, refreshed(path.read_text("utf-8"), pd.read_csv(DOCS / "results.csv")))
