"""Simulated annealing over sequences of tasks, after FastSA (Imanishi et al., NeurIPS 2023).

The energy is time, plus a price on the bytes over the budget added up along the sequence. Unlike the peak alone, that
sum rewards progress at each of several equal peaks. The price rises while the budget is broken and falls while it is
met, so a chain that starts at a low price gives up its dearest recomputations, chooses again greedily by bytes freed
per second, and then stays near the boundary. A move costs O(its runs' values × log runs).
"""

import math

import numpy as np

from lowtide.compiled import kernel_entry, kernel_inline
from lowtide.solve.remat.moves import drop, recompute, shift
from lowtide.solve.remat.sequence import finish, load, prune, store
from lowtide.solve.remat.state import KEY_BITS, SequenceState, uniform, wide
from lowtide.solve.remat.tree import settle

CHAIN = np.dtype(
    [
        ("temperature", "f8"),
        ("cooling", "f8"),
        ("price", "f8"),  # time per byte of excess, over the whole sequence
        ("price_step", "f8"),
        ("tidiness", "f8"),  # a second price, in temperatures, on every resident byte: it keeps slack free for use
        ("time_cap", "f8"),
        ("length", "i8"),
        ("best_length", "i8"),
        ("best_peak_bytes", "i8"),
        ("best_time", "f8"),
        ("moves", "i8"),  # these two count its work
        ("touched_runs", "i8"),
    ],
    align=True,
)
_PRICES = (1e-24, 1e12)


@kernel_inline
def _keep_if_best(state: SequenceState, chains: np.ndarray, best: np.ndarray) -> bool:
    """Store the sequence if it is nearer the budget than the best so far, or as near and faster."""
    chain, status = chains[0], state.status[0]
    peak_bytes = state.nodes[1].high_bytes
    over, best_over = max(peak_bytes, status.budget_bytes), max(chain.best_peak_bytes, status.budget_bytes)
    if over > best_over or (over == best_over and status.time >= chain.best_time * (1 - 1e-12)):
        return False
    chain.best_length, chain.best_peak_bytes, chain.best_time = store(state, best), peak_bytes, status.time
    return True


@kernel_inline
def _try_move(state: SequenceState, chains: np.ndarray, at: int) -> None:
    chain, status = chains[0], state.status[0]
    choice = uniform(state)
    if choice < 0.45:
        shift(state, at)
    elif choice < 0.8:
        recompute(state, at)
    else:
        drop(state, wide(state.events[at].run))
    if status.edit_count == 0 and status.faults == 0:
        return
    prune(state)
    chain.touched_runs += status.touched_count
    keep = status.faults == 0 and (status.added_time <= 0 or status.time + status.added_time <= chain.time_cap)
    if keep:
        clutter = chain.tidiness * status.added_area / (status.buckets << KEY_BITS)
        allowance = -chain.temperature * (math.log(1 - uniform(state)) + clutter) - status.added_time
        keep = settle(state, allowance * status.buckets / chain.price)
    finish(state, keep)


@kernel_entry
def anneal(
    state: SequenceState, chains: np.ndarray, sequence: np.ndarray, best: np.ndarray, epochs: int, sweeps: int
) -> None:
    """Continue the chain in `chains[0]` from `sequence`. A sweep offers a move to every event in turn."""
    chain, status = chains[0], state.status[0]
    for _ in range(epochs):
        load(state, sequence, chain.length)
        wait = 0  # moves until the sequence may be stored again, which keeps storing O(1) a move
        for _ in range(sweeps):
            fitting = tried = 0
            for at in range(len(state.values), status.event_count):
                if state.runs[state.events[at].run].active:
                    _try_move(state, chains, at)
                    tried += 1
                    fitting += state.nodes[1].high_bytes <= status.budget_bytes
                    wait -= 1
                    if wait < 0 and _keep_if_best(state, chains, best):
                        wait = status.length // 32
            chain.moves += tried
            chain.price *= chain.price_step if 4 * fitting < tried else 1 / chain.price_step
            chain.price = min(max(chain.price, _PRICES[0]), _PRICES[1])
        _keep_if_best(state, chains, best)
        chain.length = store(state, sequence)
        chain.temperature *= chain.cooling
