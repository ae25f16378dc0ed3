from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.core.costs import Transfers
from lowtide.core.graph import COLLECTIVE, GATHER, WAIT, Role
from lowtide.core.link import ROOM, Message, starts, with_link
from lowtide.core.simulate import eager_plan
from tests.graphs import Builder


def blocks_of(count, link_s):
    """Each gathers 100 bytes, and then computes for a second."""
    return [Message(2 * at, link_s, 100) for at in range(count)], [0.0, 1.0] * count


def test_a_gather_begins_no_earlier_than_hides_it():
    assert starts(*blocks_of(5, 0.4), [10**6] * 10) == [0, 0, 1, 2, 3]


def test_a_slow_link_begins_as_early_as_there_is_room():
    assert starts(*blocks_of(5, 9.0), [200] * 10) == [0, 0, 0, 1, 2]


def test_with_no_room_each_gather_blocks():
    assert starts(*blocks_of(3, 0.4), [99] * 6) == [0, 1, 2]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([None, 0, 30, 100]), st.floats(0, 2), st.integers(0, 250)), max_size=40))
def test_gathers_begin_in_order_and_take_only_spare_bytes(moments):
    messages = [Message(at, time_s, size) for at, (size, time_s, _) in enumerate(moments) if size is not None]
    spare = [spare_bytes for *_, spare_bytes in moments]
    found = starts(messages, [time_s * (size is None) for size, time_s, _ in moments], spare)
    for at, (start, each) in enumerate(zip(found, messages, strict=True)):
        assert 0 <= start <= at and (each.gathered_bytes or start == at)
        for moment in range(messages[start].moment + 1, each.moment + 1):
            spare[moment] -= each.gathered_bytes
    of_gathers = [start for start, each in zip(found, messages, strict=True) if each.gathered_bytes]
    assert of_gathers == sorted(of_gathers) and min(spare, default=0) >= 0


@pytest.mark.parametrize(("room_bytes", "overlap", "time_s"), [(100, True, 3.3), (0, True, 3.9), (100, False, 3.9)])
def test_only_the_first_gather_costs_time_where_there_is_room_and_a_link_beside_compute(room_bytes, overlap, time_s):
    builder = Builder()
    x, room = builder.value(64, Role.INPUT), builder.value(room_bytes, Role.BUFFER)
    builder.storages[room] = replace(builder.storages[room], name=ROOM)
    for _ in range(3):
        (whole,) = builder.run([builder.value(50, Role.PARAMETER)], [100], time_s=0.3, target=GATHER)
        (x,) = builder.run([x, whole], [64], time_s=1.0)
    graph, costs = builder.finish([x, room], transfers=Transfers(overlap=overlap))
    timed = with_link(graph, costs, replace(eager_plan(graph, costs), arena_peak_bytes=1000))
    assert (timed.time_s, timed.eager_time_s) == pytest.approx((time_s, 3.3 if overlap else 3.9))


def test_a_reduction_runs_beside_what_comes_before_its_wait():
    builder = Builder()
    (flat,) = builder.run([builder.value(50, Role.PARAMETER)], [100], time_s=0.0, target=GATHER)
    (sent,) = builder.run(writes=[flat], time_s=1.5, target=f"{COLLECTIVE}reduce_scatter")
    (x,) = builder.run([], [64], time_s=1.0)
    graph, costs = builder.finish(
        [x, *builder.run(writes=[sent], time_s=0.0, target=WAIT)], transfers=Transfers(overlap=True)
    )
    assert with_link(graph, costs, eager_plan(graph, costs)).time_s == pytest.approx(1.5)
