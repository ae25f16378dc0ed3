"""Runs annealing chains from a valid sequence to the best that they meet, within a limit on their work."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event

import numpy as np

from lowtide.solve.limits import Limits
from lowtide.solve.remat.anneal import CHAIN, anneal
from lowtide.solve.remat.state import SequenceState, new_state
from lowtide.solve.remat.tasks import LEAST_TIME, Tasks

_CALL_MOVES = 100_000
"""The moves between two looks at the limits."""
_WORK = {"moves": 10, "touched_runs": 280}
_CHAIN_WORK, _CALL_WORK = 300_000, 30_000
SWEEPS = 60
"""The length of a chain. Many short chains, each from the best so far, gain more than a long one in the same time."""
_EPOCH_SWEEPS = 4
_CLEANING_SWEEPS = 4
_PRICE_STEP = 1.26
"""For each sweep: a million times over a whole chain."""
_COOLING = 0.03
"""Over a whole chain."""


@dataclass(frozen=True)
class Found:
    sequence: np.ndarray
    peak_bytes: int
    time: float
    """Of every task in the sequence, in the tasks' unit."""
    price: float = 0.0
    """What a byte over the budget cost when its chain ended."""

    def rank(self, budget_bytes: int) -> tuple[int, float]:
        return max(self.peak_bytes, budget_bytes), self.time


@dataclass(frozen=True)
class Chain:
    start: Found
    budget_bytes: int
    price: float
    """Of a byte over the budget, at first."""
    hottest: float
    """In the tasks' unit of time."""
    tidiness: float
    seed: int
    time_cap: float = math.inf


def run_pair(tasks: Tasks, first: Chain, second: Chain, limits: Limits) -> Found:
    """Run two chains for one budget side by side, and return the better result."""
    stop, limits_of_first, limits_of_second = Event(), limits.beside(), limits.beside()
    with ThreadPoolExecutor(1, "lowtide-search") as pool:
        try:
            other = pool.submit(run_chain, tasks, second, limits_of_second, stop)
            results = run_chain(tasks, first, limits_of_first, stop), other.result()
        finally:
            stop.set()
    limits.join(limits_of_first, limits_of_second)
    return min(results, key=lambda found: found.rank(first.budget_bytes))


def run_chain(tasks: Tasks, settings: Chain, limits: Limits, stop: Event) -> Found:
    """The sequence nearest the budget, and the fastest such; never worse than the start."""
    start = settings.start
    event_count = max(1, int(tasks.tasks["use_count"][start.sequence].sum()))
    state = _state_with_room(tasks, len(start.sequence), event_count, settings.seed)
    state.status["budget_bytes"] = settings.budget_bytes
    sequence, best = np.zeros((2, len(state.runs)), np.uint32)
    sequence[: len(start.sequence)] = best[: len(start.sequence)] = start.sequence

    sweeps = max(1, min(_EPOCH_SWEEPS, 2 * _CALL_MOVES // event_count))
    epochs = SWEEPS // sweeps
    chains = np.zeros(1, CHAIN)
    chain = chains[0]
    chain["length"] = chain["best_length"] = len(start.sequence)
    chain["best_peak_bytes"], chain["best_time"] = start.peak_bytes, start.time
    chain["price"] = settings.price
    chain["price_step"] = _PRICE_STEP
    chain["tidiness"], chain["time_cap"] = settings.tidiness / tasks.mean_bytes, settings.time_cap
    chain["cooling"] = _COOLING ** (1 / epochs)

    def run(epoch_count: int, sweep_count: int) -> None:
        anneal(state, chains, sequence, best, epoch_count, sweep_count)
        limits.spend(_CALL_WORK + sum(work * int(chain[counter]) for counter, work in _WORK.items()))
        chains[list(_WORK)] = 0

    limits.spend(_CHAIN_WORK)
    first_left, done, ran = limits.left, 0, 0
    while done < epochs and not limits.expired and not stop.is_set():
        count = max(1, min(epochs - done, ran + 1, _CALL_MOVES // (sweeps * event_count)))
        if ran:  # a chain that the limit would cut off while hot, or over the budget, takes longer strides instead
            affordable = 0.8 * ran * limits.left / (first_left - limits.left)
            if affordable < epochs - done:
                count, skipped = 1, int((epochs - done) / max(1.0, affordable) - 0.5)
                chain["price"] *= _PRICE_STEP ** (skipped * sweeps)
                done += skipped
                if skipped:
                    limits.note_cut()
        chain["temperature"] = settings.hottest * chain["cooling"] ** done
        run(count, sweeps)
        done, ran = done + count, ran + count
    price = float(chain["price"])

    # With no heat and a hard limit, only what is not needed goes.
    state.status["budget_bytes"] = max(settings.budget_bytes, chain["best_peak_bytes"])
    sequence[:], chain["length"] = best, chain["best_length"]
    chain["temperature"], chain["price"] = LEAST_TIME / 100, 1e12
    for _ in range(_CLEANING_SWEEPS):
        if not limits.expired and not stop.is_set():
            run(1, 1)
    return Found(best[: chain["best_length"]].copy(), int(chain["best_peak_bytes"]), float(chain["best_time"]), price)


def _state_with_room(tasks: Tasks, length: int, event_count: int, seed: int) -> SequenceState:
    """Room for the sequence to double, and for a spare run of every task."""
    room, event_room = 2 * length + len(tasks.tasks) + 512, 2 * event_count + len(tasks.uses) + 2048
    return new_state(tasks.tasks, tasks.uses, tasks.values, room, event_room, seed)
