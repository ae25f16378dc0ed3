import pytest
from torch import distributed

from lowtide.core.errors import BudgetError
from lowtide.runtime import peers


def test_a_refusal_that_nobody_came_to_hear_ends_later_calls_on_every_rank(monkeypatch):
    monkeypatch.setattr(peers, "PATIENCE_S", 0)
    store = distributed.HashStore()
    first, second = (peers.Peers(store, position, [0, 1]) for position in (0, 1))
    with pytest.raises(BudgetError), first.sharing_refusals(lambda: None):
        raise BudgetError("too small.", 100)
    with pytest.raises(RuntimeError, match=r"out of step.*too small"), first.sharing_refusals(lambda: None):
        first.agree("the same")
    with pytest.raises(BudgetError, match="on rank 0: too small"):
        second.agree("the same")
    with pytest.raises(RuntimeError, match="rank 0 has stopped"):
        second.agree("the same")
