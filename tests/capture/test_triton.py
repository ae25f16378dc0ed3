"""Triton launches as operators. With no GPU, PyTorch stands for the kernel, and Triton's compiler is real."""

from inspect import currentframe
from traceback import walk_stack
from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional

from lowtide.planning.recording import record
from tests.loops import assert_trains_as_eager, batches, classifier, mlp, training

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402

from tests.device import triton_kernels  # noqa: E402


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """For each real launch, whether the step's Python was the caller."""
    seen = []

    def run(kernel, *args, grid, warmup, **_):
        if not warmup:
            callers = {frame.f_code.co_name for frame, _ in walk_stack(currentframe())}
            seen.append("run_step" in callers and "_resume" not in callers)
            tensors = [item.data_ptr() and item.detach().view(-1) for item in args if torch.is_tensor(item)]
            tensors[2][: args[3]] = tensors[0] * tensors[1] * args[4]

    monkeypatch.setattr(triton.JITFunction, "run", run)
    monkeypatch.setattr(triton.runtime.driver, "_active", Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    return seen


def squaring(rows=(256, 256, 256)):
    loop = classifier(mlp(64, 6), data=[batches(1, count, 64)[0] for count in rows])
    model, optimizer = loop.state

    def loss_of(x, y):
        for at in range(0, 18, 3):
            x = triton_kernels.Squared.apply(model[at : at + 3](x))
        return functional.cross_entropy(model[-1](x), y)

    loop.step = training(optimizer, loss_of)
    return loop


def test_a_launch_is_an_operator_that_writes_only_its_result():
    graph = record(triton_kernels.multiply, (), (torch.ones(8), torch.ones(8)), {})
    empty, launch = graph.operators
    assert (len(launch.reads), [old for old, _ in launch.writes]) == (3, list(empty.makes))


@pytest.mark.parametrize("static", [False, True])
def test_launches_are_recomputed_and_serve_other_sizes_with_eagers_bits(launches, static):
    step = assert_trains_as_eager(lambda: squaring((512, 512, 400, 512)), budget="min", static=static)
    assert not any(launches) and len(launches) > 2 * 4 * 12 and step.solves == 1


def test_a_number_may_change_from_call_to_call():
    def make():
        loop, factors = classifier(data=batches(4)), iter((0.5, 1.5, 2.5, 0.5))
        model, optimizer = loop.state
        scaled = lambda x: triton_kernels.multiply(x, x, next(factors))  # noqa: E731
        loop.step = training(optimizer, lambda x, y: functional.cross_entropy(model(scaled(x)), y))
        return loop

    assert assert_trains_as_eager(make).solves == 1


def test_a_kernel_that_makes_pointers_from_integers_runs_at_once_on_real_bytes(launches, monkeypatch):
    monkeypatch.setattr(triton_kernels, "_multiply", triton_kernels.multiply_through_integers)
    assert_trains_as_eager(squaring)
    assert launches.count(True) == 3 * 12
