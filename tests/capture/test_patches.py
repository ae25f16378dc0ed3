"""A step leaves PyTorch as it was, and other threads see nothing of it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

import lowtide
from lowtide.capture import patches
from lowtide.ir import switches
from lowtide.planning.recording import record
from tests.loops import assert_same, batches, classifier, mlp, snapshot


@pytest.mark.parametrize("ending", [None, KeyError, KeyboardInterrupt])
def test_every_patch_is_undone(ending):
    def attributes():
        table = patches.TABLE + patches.ASSUMED_GPU_TABLE
        return [vars(owner).get(name) for owner, name, _ in table], switches.current(), set(vars(loop.state[1]))

    def step(x, y):
        during.append(attributes())
        loop.step(x, y)
        if ending:
            raise ending

    loop, during = classifier(), []
    before = attributes()
    for call in (
        lowtide.optimize(step, *loop.state),
        lambda *batch: record(step, loop.state, batch, {}, device="cuda"),
    ):
        with suppress(KeyError, KeyboardInterrupt):
            call(*loop.batches[0])
        assert attributes() == before
    assert not any(now is was for now, was in zip(during[1][0], before[0], strict=True))


def in_other_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_another_thread_computes_and_draws_as_it_would_beside_an_eager_step():
    def step(x):
        noisy = torch.nn.functional.dropout(x, 0.5)
        seen = in_other_thread(lambda: (torch.rand(3).numpy().tolist(), (x * 2).tolist(), torch.get_rng_state()))
        return noisy + torch.rand(4), seen[:2], seen[2].tolist()

    def outcome(function):
        torch.manual_seed(0)
        return [(noisy.tolist(), *rest) for noisy, *rest in (function(torch.ones(4)) for _ in range(3))]

    assert outcome(lowtide.optimize(step)) == outcome(step)


def test_two_threads_plan_and_run_at_once():
    def made():
        torch.manual_seed(0)
        return [classifier(mlp(width), torch.optim.Adam, batches(6, width=width)) for width in (24, 40)]

    def train(loop):
        def step(x, y):
            both_inside.wait(timeout=60)
            return loop.step(x, y).item()

        planned = lowtide.optimize(step, *loop.state, budget="min", timeout=1)
        return snapshot(loop, [planned(*batch) for batch in loop.batches])

    both_inside = threading.Barrier(2)
    expected = [snapshot(loop, [loop.step(*batch).item() for batch in loop.batches]) for loop in made()]
    with ThreadPoolExecutor(2) as pool:
        for found, eager in zip(pool.map(train, made()), expected, strict=True):
            assert_same(found, eager)
