"""What cannot be planned is refused by name, with the user's line, and with all state as it was."""

import math
import queue
import re
import signal

import pytest
import torch
from torch import nn

import lowtide
from tests.loops import Loop, assert_same, batches, classifier, mlp, snapshot


def normed():
    loop = classifier(nn.Sequential(nn.BatchNorm1d(32), mlp(dropout=0.2)), torch.optim.Adam)
    loop.step(*loop.batches[0])
    loop.state[0](loop.batches[1][0]).sum().backward()
    return loop


def swallowed(loss):
    try:
        return bool(loss > 0)
    except Exception:  # noqa: BLE001
        return False


ITEMS = iter(range(100))
STRAY = torch.optim.SGD(nn.Linear(1, 1).parameters())
OLD = nn.Linear(1, 1)(torch.ones(1))


@pytest.mark.parametrize(
    ("misdeed", "cause"),
    [
        (lambda loss: 1 if loss > 0 else 2, "torch.where"),
        (lambda loss: 1 if loss.item() > 0 else 2, "read from a tensor"),
        (lambda loss: math.exp(loss.item()), "read from a tensor"),
        (lambda loss: print(f"{loss.item():.2f}"), "read from a tensor"),
        (lambda loss: loss * loss.item(), "read from a tensor"),
        (lambda loss: float(loss), ".item()"),
        (lambda loss: loss.numpy(), "NumPy"),
        (lambda loss: loss.expand(3)[loss.expand(3) > 0], "fixed shape"),
        (lambda loss: loss * next(ITEMS), "iterator `ITEMS`"),
        (lambda loss: STRAY.step(), "SGD was not passed"),
        (lambda loss: loss * OLD, "autograd history"),
        (lambda loss: torch.add(loss.expand(3), 1, out=torch.empty(0)), "resizes"),
        (lambda loss: setattr(OLD, "data", loss.expand(1)), ".data.copy_"),
        (lambda loss: f"{loss}", "Text needs"),
        (lambda loss: queue.Queue().put(loss), "queue"),
        (lambda loss: torch.distributions.Normal(loss, loss), "validate_args=False"),
        (swallowed, "tensor's value"),
    ],
)
def test_capture_error_names_the_line_and_changes_nothing(misdeed, cause):
    loop = normed()
    before = snapshot(loop)
    with pytest.raises(lowtide.CaptureError, match=re.escape(cause)) as refusal:
        lowtide.optimize(lambda x, y: misdeed(loop.step(x, y)), *loop.state)(*loop.batches[0])
    assert re.match(rf"{re.escape(__file__)}:\d+", str(refusal.value))
    assert_same(snapshot(loop), before)


def test_the_users_own_error_passes_through_and_changes_nothing():
    loop, seen = normed(), []
    before = snapshot(loop)

    def step(x, y):
        seen.append(loop.step(x, y))
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        lowtide.optimize(step, *loop.state)(*loop.batches[0])
    assert_same(snapshot(loop), before)
    assert seen == []
    assert torch.ones(()).item() == 1


@pytest.mark.parametrize("spill", [False, True])
def test_an_impossible_budget_names_one_that_works(spill):
    loop = normed()
    before = snapshot(loop)
    with pytest.raises(lowtide.BudgetError, match="KiB") as refusal:
        lowtide.optimize(loop.step, *loop.state, budget="50KiB", spill=spill, timeout=2)(*loop.batches[0])
    assert_same(snapshot(loop), before)
    step = lowtide.optimize(loop.step, *loop.state, budget=refusal.value.minimum_bytes, spill=spill, timeout=2)
    step(*loop.batches[0])
    assert step.plan.arena_peak_bytes <= refusal.value.minimum_bytes


def test_saving_inside_the_step_is_refused_before_the_file_is_touched(tmp_path):
    model, path = mlp(), tmp_path / "best.pt"
    path.write_text("kept")
    with pytest.raises(lowtide.CaptureError, match="saves a file"):
        lowtide.optimize(lambda: torch.save(model.state_dict(), path), model)()
    assert path.read_text() == "kept"


def test_reading_optimizer_state_is_refused_even_while_it_is_empty():
    loop = classifier()
    with pytest.raises(lowtide.CaptureError, match="optimizer's state"):
        lowtide.optimize(lambda: len(loop.state[1].state), *loop.state)()
    assert loop.state[1].state == {}


def test_ctrl_c_waits_until_the_capture_has_been_undone():
    loop, reached = normed(), iter(range(9))
    before = snapshot(loop)

    def step(x, y):
        signal.raise_signal(signal.SIGINT)
        loop.step(x, y)
        next(reached)

    with pytest.raises(KeyboardInterrupt):
        lowtide.optimize(step, *loop.state)(*loop.batches[0])
    assert next(reached) == 1
    assert_same(snapshot(loop), before)


def test_lbfgs_is_refused_with_its_way_out():
    loop = classifier(optimizer=torch.optim.LBFGS)
    with pytest.raises(lowtide.CaptureError, match="Plan its closure"):
        lowtide.optimize(lambda: loop.state[1].step(lambda: 0), *loop.state)()


def test_a_write_to_overlapping_inputs_is_refused():
    data = torch.ones(8)
    with pytest.raises(lowtide.CaptureError, match="shares memory"):
        lowtide.optimize(lambda a, b: a.add_(1) + b)(data[1:], data[:-1])
    assert data.tolist() == [1] * 8


def test_a_result_cannot_be_differentiated_outside_the_step():
    model = mlp()
    loop = Loop(lambda x, _: model(x).sum(), (model,), batches(1))
    with pytest.raises(RuntimeError, match="inside the planned function"):
        (lowtide.optimize(loop.step, model)(*loop.batches[0]) + model[0].bias.sum()).backward()


@pytest.mark.parametrize(
    ("options", "named"),
    [({"budget": "6 gigs"}, "6 gigs"), ({"budget": -1}, "-1"), ({"budget": 0.5}, "50%"), ({"timeout": -1}, "timeout")],
)
def test_bad_options_are_refused_at_once(options, named):
    with pytest.raises(ValueError, match=named):
        lowtide.optimize(mlp(), **options)


def test_state_must_be_modules_and_optimizers():
    with pytest.raises(TypeError, match="not str"):
        lowtide.optimize(print, mlp(), "6GiB")
