"""Packs public instances beside OmniMalloc (if it is installed), and shows how the packer scales.

    python benchmarks/packing.py FOLDER

FOLDER holds CSV files in MiniMalloc's format. A name such as A.1048576.csv gives a capacity; the others are
minimised. Times are CPU seconds on one thread, without reading files or compiling. Every layout is validated here.
"""

import argparse
import statistics
import time
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from lowtide.formats.buffers import Buffer, read_buffers
from lowtide.solve.limits import Limits
from lowtide.solve.pack.table import pack_buffers

Packer = Callable[[], Sequence[int]]
SCALES = 1_000, 10_000, 100_000


def height(buffers: Sequence[Buffer], offsets: Sequence[int]) -> int:
    rows = sorted((b.lower, b.upper, at, at + b.size_bytes) for b, at in zip(buffers, offsets, strict=True))
    lower, upper, low, high = np.array(rows).T.copy()
    for at, end in enumerate(np.searchsorted(lower, upper)):
        if low[at] < 0 or ((low[at + 1 : end] < high[at]) & (high[at + 1 : end] > low[at])).any():
            raise SystemExit("a layout is not valid")
    return int(high.max())


def timed(buffers: Sequence[Buffer], packer: Packer) -> tuple[int, float]:
    started_s = time.process_time()
    offsets = packer()
    elapsed_s = time.process_time() - started_s
    return height(buffers, offsets), elapsed_s


def ours(buffers: Sequence[Buffer], timeout_s: float, capacity: int | None = None, seed: int = 0) -> list[int]:
    return pack_buffers(buffers, replace(Limits.after(timeout_s), seed=seed), capacity).offsets.tolist()


def bound(buffers: Sequence[Buffer]) -> int:
    return pack_buffers(buffers, Limits.after(0)).bound


def omnimalloc_packers(buffers: Sequence[Buffer], timeout_s: float) -> list[Packer]:
    """Its default portfolio of greedy orders, and its search."""
    import omnimalloc
    from omnimalloc.allocators import OmniAllocator, SupermallocAllocator

    omnimalloc.set_max_threads(1)
    given = [omnimalloc.Allocation(at, b.size_bytes, b.lower, b.upper) for at, b in enumerate(buffers)]

    def run(allocator: object) -> list[int]:
        return [placed.offset for placed in sorted(omnimalloc.allocate(given, allocator), key=lambda each: each.id)]

    return [partial(run, OmniAllocator()), partial(run, SupermallocAllocator(timeout_s, num_threads=1))]


def public(folder: Path, timeout_s: float, seeds: int) -> None:
    peer = find_spec("omnimalloc") is not None
    row("Instance", "Buffers", "Peak load", "lowtide", "Median s", "Slowest s", *["omni", "supermalloc"] * peer)
    for path in sorted(folder.glob("*.csv")):
        buffers, suffix = read_buffers(path).buffers, path.stem.rpartition(".")[2]
        capacity = int(suffix) if suffix.isdecimal() else None
        runs = [timed(buffers, partial(ours, buffers, timeout_s, capacity, seed)) for seed in range(seeds)]
        heights, times_s = zip(*runs, strict=True)
        others = [timed(buffers, packer) for packer in omnimalloc_packers(buffers, timeout_s)] if peer else []
        figures = [f"{count:,}" for count in (len(buffers), bound(buffers), max(heights))]
        figures += [f"{statistics.median(times_s):.2f}", f"{max(times_s):.2f}"]
        row(path.stem, *figures, *(f"{arena:,} in {elapsed_s:.2f} s" for arena, elapsed_s in others))


def training_like(count: int) -> list[Buffer]:
    """A third of the buffers are saved for a backward pass, so that pairs alive together grow as the square."""
    rng = np.random.default_rng(0)
    sizes = 64 * 2 ** rng.integers(0, 16, count) * rng.integers(1, 4, count)
    lower = rng.integers(0, count, count)
    saved = (lower < count // 2) & (rng.random(count) < 2 / 3)
    upper = np.where(saved, count - lower, lower) + rng.geometric(0.2, count)
    return [Buffer(str(at), *map(int, row)) for at, row in enumerate(zip(lower, upper, sizes, strict=True))]


def scattered(count: int) -> list[Buffer]:
    """Short lives and unrelated sizes: a heap with no structure."""
    rng = np.random.default_rng(0)
    upper = np.arange(count) + rng.geometric(0.02, count)
    return [Buffer(str(at), at, int(upper[at]), int(size)) for at, size in enumerate(rng.integers(1, 2**20, count))]


def scaling(timeout_s: float) -> None:
    row("Series", "Buffers", "First layout", "s", "MiB", "Final layout", "s")
    for series in (training_like, scattered):
        for count in SCALES:
            buffers = series(count)
            least = bound(buffers)
            first, first_s = min(timed(buffers, partial(ours, buffers, 0)) for _ in range(3))
            tracemalloc.start()
            ours(buffers, 0)
            memory_mib = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            final, final_s = timed(buffers, partial(ours, buffers, timeout_s))
            figures = f"{first / least - 1:+.2%}", f"{first_s:.3f}", f"{memory_mib:.1f}", f"{final / least - 1:+.2%}"
            row(series.__name__, f"{count:,}", *figures, f"{final_s:.2f}")


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", help="without one, only the scaling series runs")
    parser.add_argument("--timeout", type=float, default=20.0, help="seconds for each run (default: 20)")
    parser.add_argument("--seeds", type=int, default=5, help="runs of lowtide on each instance (default: 5)")
    options = parser.parse_args()
    if options.folder and not any(options.folder.glob("*.csv")):
        parser.error(f"there is no CSV file in {options.folder}")
    pack_buffers(scattered(60), Limits.after(0.2))  # compiles or loads the kernels
    if options.folder:
        public(options.folder, options.timeout, options.seeds)
        print()
    scaling(options.timeout)


if __name__ == "__main__":
    main()
