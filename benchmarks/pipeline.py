"""Times `dvc repro` and a repeat of it, and follows their memory. Run it in a fresh clone, on an idle machine.

`python benchmarks/pipeline.py --table` only prints each model's row, from results/results.csv.
"""

import argparse
import resource
import time
from contextlib import suppress

import pandas as pd
import psutil
from tables import markdown, models

from lowtide.core.budget import format_bytes

_SAMPLE_S = 0.25


def repro() -> tuple[float, int]:
    """Seconds, and the most that all its processes held together. Pages that they share count for each.

    A run that fails still says what it took, since one failed case makes the whole run end with an error.
    """
    start_s, peak_bytes = time.monotonic(), 0
    run = psutil.Popen(["dvc", "repro"])
    while run.poll() is None:
        with suppress(psutil.Error):
            peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in (run, *run.children(recursive=True))))
        time.sleep(_SAMPLE_S)
    taken_s = time.monotonic() - start_s
    peak_bytes = max(peak_bytes, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    if run.returncode:
        raise SystemExit(f"dvc repro failed, after {taken_s / 60:.1f} minutes and {format_bytes(peak_bytes)}")
    return taken_s, peak_bytes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="store_true")
    if not parser.parse_args().table:
        (whole_s, peak_bytes), (repeat_s, _) = repro(), repro()
        print(f"Measured: {whole_s / 60:.1f} minutes and {format_bytes(peak_bytes)}; a repeat took {repeat_s:.1f} s")
    print(markdown(models(pd.read_csv("results/results.csv"))), end="")
