"""What cannot be planned is refused by name, with the user's line, and with all state as it was."""

import re
import signal

import pytest
import torch
from torch import nn

import lowtide
from tests.loops import assert_same, batches, classifier, mlp, snapshot


def normed():
    loop = classifier(nn.Sequential(nn.BatchNorm1d(32), mlp(dropout=0.2)), torch.optim.Adam)
    loop.step(*loop.batches[0])
    loop.state[0](loop.batches[1][0]).sum().backward()
    return loop


def swallowed(loss):
    try:
        return bool(loss > 0)
    except Exception:  # noqa: BLE001
        return None


@pytest.mark.parametrize(
    ("misdeed", "options", "cause"),
    [
        (lambda loss: torch.ops.higher_order.cond(loss > 0, torch.sin, torch.cos, (loss,)), {}, "operator cond"),
        (swallowed, {"static": True}, "reads a tensor's value"),
        (lambda loss: torch._C.TensorBase.data_ptr(loss), {}, "not computed yet"),
        (lambda loss: loss.item(), {"static": True}, "reads a tensor's value"),
        (lambda loss: f"{loss}", {"static": True}, "static=True"),
        (lambda loss: loss.numpy(), {"static": True}, "numpy needs a tensor's memory"),
        (lambda loss: loss.expand(3)[loss.expand(3) > 0], {"static": True}, "indexed by a mask"),
    ],
)
def test_capture_error_names_the_line_and_changes_nothing(misdeed, options, cause):
    loop = normed()
    model, optimizer = loop.state
    before = snapshot(loop)

    def step(x, y):
        loss = nn.functional.cross_entropy(model(x), y)
        misdeed(loss.detach())
        loss.backward()
        optimizer.step()

    with pytest.raises(lowtide.CaptureError, match=re.escape(cause)) as refusal:
        lowtide.optimize(step, *loop.state, **options)(*loop.batches[0])
    assert re.match(rf"{re.escape(__file__)}:\d+", str(refusal.value))
    assert_same(snapshot(loop), before)


def test_a_refusal_after_work_has_been_applied_says_so():
    loop = classifier()

    def step(x, y):
        loop.step(x, y)
        float(loop.state[0][0].bias.sum().detach())
        return torch._C.TensorBase.data_ptr(x * 2)

    with pytest.raises(lowtide.CaptureError, match=r"all that the step did before .*float\(.*had been applied"):
        lowtide.optimize(step, *loop.state)(*loop.batches[0])


def test_a_budget_that_fails_at_a_read_says_that_the_rest_may_need_more():
    with pytest.raises(lowtide.BudgetError, match=r"may need much more: .* as far as .*test_refusals.py"):
        lowtide.optimize(lambda x: x.sin().sum().item(), budget=100)(torch.ones(1000))


def test_a_tensor_that_a_refused_call_has_left_behind_says_why_it_has_no_data():
    kept = []
    with pytest.raises(lowtide.BudgetError):
        lowtide.optimize(lambda x: kept.append(x.sin()), budget=100)(torch.ones(1000))
    with pytest.raises(RuntimeError, match="has not computed it"):
        kept[0].sum()
    with pytest.raises(lowtide.CaptureError, match="has no data"):
        lowtide.optimize(lambda: kept[0] + 1)()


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


def test_ctrl_c_in_the_steps_python_takes_the_call_back():
    loop = normed()
    step = lowtide.optimize(lambda x, y, press: (loop.step(x, y), press and signal.raise_signal(press)), *loop.state)
    for _ in range(2):
        step(*loop.batches[0], None)
    before = snapshot(loop)
    with pytest.raises(KeyboardInterrupt, match="weights are as before"):
        step(*loop.batches[0], signal.SIGINT)
    assert_same(snapshot(loop), before)


def test_under_a_budget_a_result_cannot_be_differentiated_outside_the_step():
    model = mlp()
    with pytest.raises(RuntimeError, match="inside the planned function"):
        lowtide.optimize(lambda x: model(x).sum(), model, budget="min")(batches(1)[0][0]).backward()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"budget": "6 gigs"}, "6 gigs"),
        ({"budget": -1}, "-1"),
        ({"budget": 0.5}, "50%"),
        ({"timeout": -1}, "timeout"),
        ({"static": "yes"}, "static"),
    ],
)
def test_bad_options_are_refused_at_once(options, named):
    with pytest.raises(ValueError, match=named):
        lowtide.optimize(mlp(), **options)


def test_state_must_be_modules_and_optimizers():
    with pytest.raises(TypeError, match="not str"):
        lowtide.optimize(print, mlp(), "6GiB")


def test_a_refusal_says_what_the_largest_tensor_is_and_which_line_makes_it():
    def step(x):
        return torch.rand_like(x).cumsum(0).outer(x).cumsum(1).sum()

    with pytest.raises(lowtide.BudgetError) as caught:
        lowtide.optimize(step, budget="1MiB", timeout=0.1)(torch.ones(1024))
    text = str(caught.value)
    assert "a float32 activation of shape [1024, 1024]" in text and f"{__file__}:" in text and ".outer(x)" in text
    assert "exact=False" not in text and "spills" not in text and "timeout" not in text
