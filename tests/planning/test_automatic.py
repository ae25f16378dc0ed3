"""`budget="auto"`: what it reads, and what happens when memory runs out all the same."""

import logging
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import proclimits
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lowtide
from lowtide.core.budget import rounded_down
from lowtide.device.cpu import Cpu
from lowtide.device.cuda import Cuda
from lowtide.runtime.run import Run
from tests.loops import assert_trains_as_eager, batches, classifier, mlp

MIB, GIB = 2**20, 2**30


def deep():
    return classifier(mlp(64, 12), data=batches(3, 1024, 64))


@given(st.integers(1, 2**45))
@settings(max_examples=100, derandomize=True)
def test_a_budget_is_rounded_down_a_little_and_only_once(size_bytes):
    assert size_bytes * 16 / 17 <= rounded_down(size_bytes) == rounded_down(rounded_down(size_bytes)) <= size_bytes


def test_a_step_that_fits_anyway_is_only_reordered_and_the_choice_is_logged(caplog):
    with caplog.at_level(logging.INFO, "lowtide"):
        step = assert_trains_as_eager(deep, budget="auto")
    assert " 0 searches" in str(step) and not step.plan.recomputed_operators
    assert step.plan.peak_bytes <= step.plan.eager_peak_bytes
    assert sum("Chose a budget of" in line for line in caplog.messages) == 1


def test_ranks_on_one_host_share_what_their_container_has_left(monkeypatch):
    monkeypatch.setattr(proclimits, "get_memory_budget", lambda: SimpleNamespace(limit=GIB, available=400 * MIB))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert 100 * MIB <= Cpu(torch.device("cpu")).room_bytes(0) < 200 * MIB


@pytest.mark.parametrize(("share", "most_bytes"), [(1.0, 23 * GIB), (0.25, 19 * GIB)])
def test_a_card_gives_its_free_memory_or_its_cap_with_the_state_that_it_holds(monkeypatch, share, most_bytes):
    answers = {
        "mem_get_info": (20 * GIB, 80 * GIB),
        "get_per_process_memory_fraction": share,
        "memory_reserved": 4 * GIB,
    }
    for name, answer in (answers | {"empty_cache": None}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert most_bytes - 3 * GIB < Cuda(torch.device("cuda", 0)).room_bytes(3 * GIB) < most_bytes


def test_it_spills_only_where_nothing_else_fits_and_never_if_told_not_to(monkeypatch):
    def wide():
        return classifier(mlp(256, 8), torch.optim.Adam, batches(2, 1024, 256))

    lowest_bytes = assert_trains_as_eager(wide, budget="min").plan.arena_peak_bytes
    monkeypatch.setattr(Cpu, "room_bytes", lambda *_: int(1.3 * lowest_bytes))
    assert not assert_trains_as_eager(wide, budget="auto").plan.spilled_bytes
    monkeypatch.setattr(Cpu, "room_bytes", lambda *_: 8 * MIB)
    assert assert_trains_as_eager(wide, budget="auto").plan.spilled_bytes
    with pytest.raises(lowtide.BudgetError, match="allow spills"):
        assert_trains_as_eager(wide, budget="auto", spill=False)


@pytest.mark.parametrize("failing_call", [1, 3])
def test_a_plan_that_runs_out_of_memory_is_made_again_for_less(monkeypatch, caplog, failing_call):
    calls, real, most_bytes = [], Run._resume, 5 * MIB

    def resume(run, *given):
        if len(calls) >= failing_call and run.program.promise_bytes > most_bytes:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(run, *given)

    def counted():
        loop, calls[:] = deep(), []
        loop.state[0].register_forward_pre_hook(lambda *_: calls.append(1))
        return loop

    monkeypatch.setattr(Run, "_resume", resume)
    step = assert_trains_as_eager(counted, budget="auto")
    assert len(calls) == 3 and step.plan.arena_peak_bytes <= most_bytes and "memory ran out" in caplog.text
    with pytest.raises(torch.OutOfMemoryError):
        assert_trains_as_eager(counted, budget="1GiB")


def test_a_step_trains_under_a_ulimit_that_falls_in_mid_run():
    code = """
import resource, torch, lowtide
from lowtide.device.arena import arena
from lowtide.device.resident import resident_bytes
from tests.loops import *

def make():
    loop = classifier(mlp(256, 24), data=batches(3, 4096, 256))
    return Loop(loop.step, loop.state, loop.batches, between)

def between(index):
    if is_limited and not index:
        arena().release()
        resource.setrlimit(resource.RLIMIT_DATA, (resident_bytes("VmData") + 120 * 2**20, resource.RLIM_INFINITY))

is_limited = False
expected, _ = run(make, lambda loop: loop.step)
is_limited = True
found, step = run(make, lambda loop: lowtide.optimize(loop.step, *loop.state, budget="auto", timeout=1))
resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
assert_same(found, expected)
assert step.plan.recomputed_operators and step.plan.eager_peak_bytes > 200 * 2**20
"""
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # or what eager has freed stays in the heap, as hidden room
    done = subprocess.run(
        [sys.executable, "-c", code], env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0 and "memory ran out" in done.stderr, done.stderr[-2000:]
