"""Times `dvc repro` and a repeat of it, and follows their memory. Run it in a fresh clone, on an idle machine.

`python benchmarks/pipeline.py --table` only prints the tables of docs/results.md, from results/results.csv.
"""

import argparse
import resource
import subprocess
import time
from contextlib import suppress

import pandas as pd
import psutil

from lowtide.core.budget import format_bytes

_SAMPLE_S = 0.25


def repro() -> tuple[float, int]:
    """Seconds, and the most that all its processes held together. Pages that they share count for each."""
    start_s, peak_bytes = time.monotonic(), 0
    run = psutil.Popen(["dvc", "repro"])
    while run.poll() is None:
        with suppress(psutil.Error):
            peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in (run, *run.children(recursive=True))))
        time.sleep(_SAMPLE_S)
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, "dvc repro")
    return time.monotonic() - start_s, max(peak_bytes, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)


def traded(row: pd.Series, lever: str) -> str:
    """The deepest point that aims to save at most half."""
    heads = [f"{lever}.savings_{saving}" for saving in (0.5, 0.25, 0.1)]
    head = next(head for head in heads if pd.notna(row[f"{head}.reached"]))
    return f"{row[f'{head}.reached']:.0%} for +{row[f'{head}.overhead']:.1%}"


def print_table() -> None:
    rows = pd.read_csv("results/results.csv").set_index(["model", "mode", "batch_size"]).sort_index()
    print("| Model | Eager GiB | Reordering saves, % | Recomputing | Spilling | Inference GiB | Reordering saves, % |")
    print("|---|---|---|---|---|---|---|")
    for model in rows.index.unique("model"):
        train, infer = rows.xs((model, "train")), rows.xs((model, "eval"))
        cells = [
            (
                " / ".join(f"{case['simulated.peak_mem_usage']:.4g}{mark(case)}" for _, case in cases.iterrows()),
                " / ".join(f"{100 * saving:.1f}" for saving in cases["node_ordering.saving"]),
            )
            for cases in (train, infer)
        ]
        trades = [traded(train.iloc[-1], lever) for lever in ("rematerialization", "spilling")]
        print(f"| {' | '.join((model, *cells[0], *trades, *cells[1]))} |")


def mark(case: pd.Series) -> str:
    return "†" if "estimated" in case["basis"] else ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="store_true")
    if not parser.parse_args().table:
        (whole_s, peak_bytes), (repeat_s, _) = repro(), repro()
        print(f"Measured: {whole_s / 60:.1f} minutes and {format_bytes(peak_bytes)}; a repeat took {repeat_s:.1f} s")
    print_table()
