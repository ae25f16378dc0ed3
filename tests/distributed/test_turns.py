from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.distributed.turns import REDUCTION, Planned, common_turns


@st.composite
def lists_of_ranks(draw):
    phases = st.lists(
        st.lists(st.sampled_from("abcd"), max_size=6), min_size=(n := draw(st.integers(1, 4))), max_size=n
    )
    found = []
    for own in draw(st.lists(phases, min_size=2, max_size=4)):
        start, turns = 0, []
        for at, name in enumerate([name for phase in own for name in (*phase, REDUCTION)][:-1]):
            start = start if name == REDUCTION else draw(st.integers(start, at))
            turns.append(Planned(name, at if name == REDUCTION else start))
        found.append(turns)
    return found


def reductions_before_each_gather(names):
    return [names[:at].count(REDUCTION) for at, name in enumerate(names) if name != REDUCTION]


@settings(derandomize=True, deadline=None)
@given(lists_of_ranks())
def test_all_ranks_get_one_order_in_which_no_gather_begins_before_its_room_or_after_its_use(lists):
    orders = [common_turns(lists, own) for own in lists]
    assert len({tuple((turn.name, turn.is_for_all) for turn in order) for order in orders}) == 1
    for own, order in zip(lists, orders, strict=True):
        planned, taken = [name for name, _ in own], [turn.name for turn in order if turn.start is not None]
        assert [name for name in taken if name] == [name for name in planned if name]
        assert taken.count(REDUCTION) == planned.count(REDUCTION) == sum(not turn.name for turn in order)
        earliest = [planned[: start + 1].count(REDUCTION) for name, start in own if name != REDUCTION]
        counts = zip(earliest, *map(reductions_before_each_gather, (taken, planned)), strict=True)
        assert all(least <= count <= most for least, count, most in counts)


def test_a_gather_goes_before_a_reduction_only_if_every_rank_has_room():
    early, late = ([Planned("a", 0), Planned(REDUCTION, 1), Planned("b", start)] for start in (0, 1))
    assert [turn.name for turn in common_turns([early, early], early)] == ["a", "b", REDUCTION]
    assert [turn.name for turn in common_turns([early, late], early)] == ["a", REDUCTION, "b"]
