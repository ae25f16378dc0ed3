import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowtide.core.costs import ROOFLINES, Roofline, estimate
from lowtide.core.errors import InputError
from lowtide.core.graph import Operator
from lowtide.device.cpu import Cpu
from lowtide.measure.allocations import FOREVER, Allocation, arrange, traced
from lowtide.measure.profile import ProfileSettings, profile
from lowtide.measure.rates import Rates
from lowtide.planning.recording import record


def graph_of(function, *args):
    return record(function, (), args, {})


def test_a_hidden_copy_is_measured_as_workspace():
    graph = graph_of(lambda x: (x.softmax(1), x[:, ::2].softmax(1)), torch.ones(64, 128))
    assert [cost.workspace_bytes for cost in profile(graph, ProfileSettings()).operators] == [0, 64 * 64 * 4]


def test_equal_kernels_are_measured_once_and_the_generator_is_untouched():
    graph = graph_of(lambda x: x * 2.0 * 3.0 + torch.rand(8), torch.ones(8))
    known, state = {}, torch.get_rng_state()
    costs = profile(graph, ProfileSettings(), known)
    assert (len(costs.operators), len(known), costs.basis, costs.transfers.measured) == (4, 3, "measured", True)
    assert torch.equal(torch.get_rng_state(), state)


def test_an_operator_too_large_to_run_is_estimated_and_marked():
    graph = graph_of(lambda x: x.sin().expand(2**40, 8).cos(), torch.ones(8))
    costs = profile(graph, ProfileSettings(transfers=False))
    assert [cost.measured for cost in costs.operators] == [True, False]
    assert costs.basis == "partly estimated"


def test_a_batch_norm_gets_a_shortcut_only_where_it_keeps_the_bits():
    def function(x, weight):
        return [torch.batch_norm(part, weight, weight, None, None, True, 0.1, 1e-5, False) for part in (x, x[..., ::2])]

    graph = graph_of(function, torch.ones(8, 6, 32, 32), torch.ones(6))
    costs = zip(graph.operators, profile(graph, ProfileSettings()).operators, strict=True)
    whole, strided = (cost for operator, cost in costs if "batch_norm" in operator.target)
    assert whole.shortcut_s is not None
    assert strided.shortcut_s is None  # another kernel, which multiplies in another order


def test_the_profiler_sees_the_allocations_that_the_arena_sees(monkeypatch):
    x = torch.ones(64, 64)
    native = traced(lambda: x.t().softmax(1))[1]
    monkeypatch.setattr(Cpu, "arena", lambda _: None)
    assert [(a.size_bytes, a.freed) for a in traced(lambda: x.t().softmax(1))[1]] == [
        (a.size_bytes, a.freed) for a in native
    ]


@pytest.mark.parametrize("setting", [{"repeats": 0}, {"threads": 1.5}, {"device": "tpu"}, {"max_total_s": -1}])
def test_bad_settings_are_refused(setting):
    with pytest.raises(InputError, match=repr(*setting.values())):
        ProfileSettings(**setting)


@given(st.lists(st.tuples(st.integers(1, 1000), st.integers(1, 8)), max_size=10))
def test_a_kernels_live_allocations_never_overlap(drawn):
    made = [Allocation(size, 2 * at, at, FOREVER if n > 6 else 2 * (at + n) - 1) for at, (size, n) in enumerate(drawn)]
    results = {a.address: a.address for a in made if a.freed == FOREVER}
    requests, workspace_bytes = arrange(made, results, borrow=True)
    for request in requests:
        room_bytes = workspace_bytes if request.result is None else made[request.result].size_bytes
        assert request.offset_bytes + request.size_bytes <= room_bytes
    for (a, first), (b, second) in itertools.combinations(zip(made, requests, strict=True), 2):
        if b.born < a.freed and first.result == second.result:
            low, high = sorted([first, second], key=lambda request: request.offset_bytes)
            assert low.offset_bytes + low.size_bytes <= high.offset_bytes


def test_a_spent_allowance_leaves_the_large_operators_estimated():
    graph = graph_of(lambda x: (x.expand(2**23, 8).cos(), x.sin()), torch.ones(8))
    costs = profile(graph, ProfileSettings(transfers=False, max_total_s=0))
    assert [cost.measured for cost in costs.operators] == [False, True]


def test_an_estimate_follows_the_rate_of_its_own_type_where_one_was_measured():
    def operator(target, moved_bytes):
        return Operator(0, target=target, moved_bytes=moved_bytes)

    rates = Rates(Roofline(1e9, 1e9, 0))
    assert rates.time_s(operator("exp", 10**9)) == 1
    for target, time_s in (("exp", 0.01), ("add", 0.002), ("neg", 0.001)):
        rates.add(operator(target, 10**6), time_s)
    assert [rates.time_s(operator(target, 10**9)) for target in ("exp", "sin")] == pytest.approx([10, 2])


@given(st.integers(1, 1000), st.booleans(), st.floats(1e-4, 10), st.sampled_from(["neg", "exp"]))
def test_a_stall_in_a_tiny_operator_changes_no_estimate(moved_bytes, arithmetic, time_s, target):
    nominal = ROOFLINES["cpu"]
    rates, large = Rates(nominal), Operator(0, target="exp", flops=10**9 * arithmetic, moved_bytes=10**7)
    rates.add(Operator(0, target=target, flops=100 * moved_bytes * arithmetic, moved_bytes=moved_bytes), time_s)
    assert rates.time_s(large) == nominal.time_s(large)


def test_large_operators_are_still_measured_after_a_stall_in_a_tiny_one(monkeypatch):
    time_s = Cpu.time_s
    monkeypatch.setattr(Cpu, "time_s", lambda self, run: time_s(self, run) + 0.01)
    graph = graph_of(lambda x: (x.expand(2**18, 8).cos(), x.sin()), torch.ones(8))
    assert profile(graph, ProfileSettings(transfers=False)).basis == "measured"


def test_a_gpus_estimate_knows_that_16_bit_products_are_quicker():
    def estimated_s(dtype):
        square = torch.empty(2048, 2048, dtype=dtype)
        return estimate(record(torch.mm, (), (square, square), {}), "cuda").total_s

    # An H100's data sheet has 67 TFLOP/s in float32, and 989 in bfloat16.
    for dtype, most in ((torch.float32, 67e12), (torch.bfloat16, 989e12)):
        assert most / 2.5 < 2 * 2048**3 / estimated_s(dtype) < most
