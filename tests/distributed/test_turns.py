from functools import reduce

from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.distributed.turns import REDUCTION, merged, taken


@st.composite
def lists_of_ranks(draw):
    phases = st.lists(
        st.lists(st.sampled_from("abcd"), max_size=6), min_size=(n := draw(st.integers(1, 4))), max_size=n
    )
    ranks = draw(st.lists(phases, min_size=2, max_size=4))
    return [[name for phase in own for name in (*phase, REDUCTION)][:-1] for own in ranks]


@settings(derandomize=True, deadline=None)
@given(lists_of_ranks())
def test_each_rank_finds_its_own_list_in_the_common_one_and_takes_part_in_every_reduction(lists):
    common = reduce(merged, lists)
    for own in lists:
        pairs = list(zip(common, taken(own, common), strict=True))
        assert [name for name, is_own in pairs if is_own] == own
        assert all(is_own for name, is_own in pairs if name == REDUCTION)
        assert merged(own, own) == own
