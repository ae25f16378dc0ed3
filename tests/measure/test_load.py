"""Profiles on a machine whose cores are taken."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import lowtide
from lowtide.core.costs import BUSY
from lowtide.device.find import require_device
from lowtide.measure import load, profile
from lowtide.zoo.load import load as load_graph
from lowtide.zoo.spec import choose
from tests.loops import batches, classifier, mlp

CPU = require_device("cpu")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_on_one_thread_a_wait_for_a_core_is_left_out(threads):
    def waits():
        started_s = time.thread_time()
        while time.thread_time() == started_s:
            time.sleep(0.2)

    threads(1)
    assert CPU.time_s(waits) < 0.1 and not load.is_busy(CPU)


@pytest.mark.parametrize(("parallel_s", "is_busy"), [(1e-4, False), (4e-3, True)])
def test_a_kernel_that_threads_slow_down_means_load(monkeypatch, threads, parallel_s, is_busy):
    ticks = iter(range(10**6))
    monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=lambda: parallel_s * next(ticks)))
    threads(2)
    assert load.is_busy(SimpleNamespace(asynchronous=False, time_s=lambda _: 2e-4)) == is_busy


def test_timing_under_load_changes_no_count_of_threads(threads):
    def counts():
        with ThreadPoolExecutor(1) as pool:
            seen.append((torch.get_num_threads(), pool.submit(torch.get_num_threads).result()))

    seen = []
    threads(2)
    load.time_under_load_s(CPU, counts)
    counts()
    assert seen == [(1, 2), (2, 2)]


@pytest.mark.parametrize("probes", [[False, True], [True, False], [True, True], [False, False]])
def test_what_was_timed_before_the_load_came_or_went_is_timed_again(monkeypatch, probes):
    answers = iter(probes)
    monkeypatch.setattr(profile, "is_busy", lambda _: next(answers))
    monkeypatch.setattr(profile, "_PROBE_EVERY_S", 1e6)
    monkeypatch.setattr("lowtide.measure.operators.time_under_load_s", lambda _, run: run() or 0.000123)
    graph = load_graph(*choose("tests.analysis.factories:mlp", mode="eval"))
    costs = profile.profile(graph, profile.ProfileSettings(transfers=False))
    assert costs.basis == (BUSY if probes[-1] else "measured")
    assert {cost.time_s == 0.000123 for cost in costs.operators} == {probes[-1]}


def test_a_profile_from_a_busy_machine_is_not_kept(monkeypatch):
    def basis():
        loop = classifier(mlp(32, 2), data=batches(1, 1007))
        step = lowtide.optimize(loop.step, *loop.state)
        step(*loop.batches[0])
        return step.plan.costs

    found = []
    for is_busy in (True, False, True):
        monkeypatch.setattr(profile, "is_busy", lambda _, answer=is_busy: answer)
        found.append(basis())
    assert found == [BUSY, "measured", "measured"]
