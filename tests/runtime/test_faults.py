"""A fault in mid-step loses nothing."""

import copy
import errno
import gc
import os
import signal
import threading
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn

import lowtide
from lowtide.device.arena import arena
from lowtide.device.spill import SpillStore
from tests.loops import assert_same, batches, classifier, mlp, snapshot, training

ADAM = import_module("torch.optim.adam")


def one_step_in(budget, folder, monkeypatch):
    monkeypatch.setenv("LOWTIDE_SPILL_DIR", str(folder))
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(256), mlp(width=256, dropout=0.1))
    loop = classifier(model, torch.optim.Adam, batches(2, rows=1024, width=256))
    step = lowtide.optimize(loop.step, *loop.state, budget=budget, spill=True, timeout=2)
    step(*loop.batches[0])
    return loop, step


@pytest.fixture
def spilling(tmp_path, monkeypatch):
    """The state and the largest operator together exceed the budget, so the plan must spill state."""
    loop, step = one_step_in("6MiB", tmp_path, monkeypatch)
    assert "exp_avg" in str(step.plan) or ".weight" in str(step.plan)
    return loop, step


def assert_all_is_normal(loop, folder):
    model, optimizer = loop.state
    tensors = [*model.parameters(), *(t for state in optimizer.state.values() for t in state.values())]
    start = arena().reserve(1)
    for tensor in [*tensors, torch.empty(1024, 256)]:
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert not start <= tensor.data_ptr() < start + 2**21
    assert len(optimizer.param_groups[0]["params"]) == len(list(model.parameters()))
    assert torch.is_grad_enabled()
    assert not list(folder.iterdir())


def test_the_spill_file_goes_with_the_step(tmp_path, monkeypatch):
    def open_files():
        return [link for link in Path("/proc/self/fd").iterdir() if str(tmp_path) in str(link.resolve())]

    _, step = one_step_in("6MiB", tmp_path, monkeypatch)
    assert len(open_files()) == 1
    del step
    gc.collect()
    assert not open_files()


def test_a_kernels_error_leaves_the_state_before_the_step(spilling, tmp_path):
    loop, step = spilling
    before, (x, y) = snapshot(loop), loop.batches[1]
    with pytest.raises(IndexError, match="No optimizer update had been applied"):
        step(x, y + 100)
    assert_all_is_normal(loop, tmp_path)
    assert_same(snapshot(loop), before)
    assert torch.isfinite(step(x, y))


def test_a_full_disk_is_named_and_loses_nothing(spilling, tmp_path, monkeypatch):
    loop, step = spilling
    before, write, room = snapshot(loop), os.pwritev, iter(range(3))

    def nearly_full(*args):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*args)

    monkeypatch.setattr(os, "pwritev", nearly_full)
    with pytest.raises(OSError, match=r"No space left.*LOWTIDE_SPILL_DIR"):
        step(*loop.batches[1])
    assert_all_is_normal(loop, tmp_path)
    assert_same(snapshot(loop), before)


def test_ctrl_c_among_the_updates_waits_until_the_step_is_complete(spilling, tmp_path, monkeypatch):
    loop, step = spilling
    twin = copy.deepcopy(loop.state)
    with torch.random.fork_rng():
        training(twin[1], lambda x, y: nn.functional.cross_entropy(twin[0](x), y))(*loop.batches[1])
    update = ADAM.adam
    monkeypatch.setattr(
        ADAM, "adam", lambda *args, **named: (signal.raise_signal(signal.SIGINT), update(*args, **named))
    )
    with pytest.raises(KeyboardInterrupt):
        step(*loop.batches[1])
    assert_all_is_normal(loop, tmp_path)
    assert all(map(torch.equal, loop.state[0].parameters(), twin[0].parameters()))
    assert all(parameter.grad is None for parameter in loop.state[0].parameters())


def test_a_fault_among_the_updates_says_how_many_were_applied(spilling, tmp_path, monkeypatch):
    loop, step = spilling
    model, _ = loop.state
    before = [p.detach().clone() for p in model.parameters()]
    update, read, updated, faults = ADAM.adam, SpillStore.read, [], []

    def failing_update(parameters, *args, **named):
        if updated:
            faults.append(True)
            raise MemoryError
        updated.extend(parameters)
        update(parameters, *args, **named)

    def failing_read(*args):
        if len(faults) == 1:  # a second fault, while state is on its way back
            faults.append(True)
            raise OSError("once")
        read(*args)

    monkeypatch.setattr(ADAM, "adam", failing_update)
    monkeypatch.setattr(SpillStore, "read", failing_read)
    with pytest.raises((MemoryError, OSError), match=f"of {len(before)} optimizer updates had been applied"):
        step(*loop.batches[1])
    assert_all_is_normal(loop, tmp_path)
    assert sum(not torch.equal(old, new) for old, new in zip(before, model.parameters(), strict=True)) == len(updated)


def test_state_is_away_while_a_new_shape_is_profiled_and_back_after_ctrl_c(tmp_path, monkeypatch):
    loop, step = one_step_in("min", tmp_path, monkeypatch)
    before, away = snapshot(loop), []

    def interrupted_profile(*_):
        for parameter in loop.state[0].parameters():
            with pytest.raises(RuntimeError, match="no data"):
                parameter.data_ptr()
            away.append(parameter)
        raise KeyboardInterrupt

    monkeypatch.setattr("lowtide.planning.profiler.profile", interrupted_profile)
    with pytest.raises(KeyboardInterrupt):
        step(*(part[:1] for part in loop.batches[1]))
    assert away
    assert_all_is_normal(loop, tmp_path)
    assert_same(snapshot(loop), before)


def test_other_threads_allocate_as_usual_during_a_step():
    loop = classifier()
    step = lowtide.optimize(loop.step, *loop.state)
    step(*loop.batches[0])
    start, stop, addresses = arena().reserve(1), threading.Event(), []

    def allocate():
        while not stop.is_set() or not addresses:
            addresses.append(torch.ones(256, 32).data_ptr())

    thread = threading.Thread(target=allocate)
    thread.start()
    for _ in range(5):
        step(*loop.batches[0])
    stop.set()
    thread.join()
    assert not any(start <= address < start + step.plan.arena_peak_bytes for address in addresses)


def test_a_profile_that_ran_out_of_memory_warns_and_is_not_kept(monkeypatch):
    def starve(*_):
        raise torch.OutOfMemoryError("no room")

    model, x = torch.nn.Conv2d(4, 4, 3).eval(), torch.ones(2, 4, 13, 11)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="ran out of memory"):
        patch.setattr("lowtide.measure.profile.measure_kernel", starve)
        lowtide.optimize(model, timeout=1)(x)
    healthy = lowtide.optimize(model, timeout=1)
    healthy(x)
    assert healthy.plan.costs == "measured"
