from concurrent.futures import ThreadPoolExecutor

import pytest
from torch import distributed

from lowtide.core.errors import BudgetError, CaptureError
from lowtide.distributed import agreement


def on_both(ranks, work):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(work, ranks))


def started(store):
    return [agreement.StoreAgreement(store, position, [0, 1]) for position in (0, 1)]


def test_a_refusal_that_nobody_came_to_hear_ends_later_calls_on_every_rank(monkeypatch):
    monkeypatch.setattr(agreement, "PATIENCE_S", 0)
    first, second = ranks = started(distributed.HashStore())
    on_both(ranks, lambda rank: rank.agree("the same"))
    with pytest.raises(BudgetError), first.sharing_refusals(lambda: None, False):
        raise BudgetError("too small.", 100)
    with pytest.raises(RuntimeError, match=r"out of step.*too small"), first.sharing_refusals(lambda: None, False):
        first.agree("the same")
    with pytest.raises(BudgetError, match="on rank 0: too small"):
        second.agree("the same")
    with pytest.raises(RuntimeError, match="rank 0 has stopped"):
        second.agree("the same")


def test_ranks_meet_after_a_restart_in_the_same_store_whatever_their_restart_counts(monkeypatch):
    store = distributed.HashStore()
    before = started(store)
    assert on_both(before, lambda rank: rank.once("plan", lambda: "old", str, str)) == ["old"] * 2
    on_both(before, lambda rank: rank.agree("old"))
    before[1].leave()
    after = []
    for position, count in enumerate(("3", "0")):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", count)
        after.append(agreement.StoreAgreement(store, position, [0, 1]))
    assert on_both(after, lambda rank: rank.once("plan", lambda: "new", str, str)) == ["new"] * 2
    with pytest.raises(CaptureError, match="communicate differently"):
        on_both(after, lambda rank: rank.agree(str(after.index(rank))))
