"""A refused call can be made again, with the result that it would have had."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import lowtide
from lowtide.capture import undo
from tests.loops import Loop, assert_same, batches, classifier, mlp, run, snapshot

WIDTH, BUDGET = 256, "6MiB"
"""Each weight is too large for a copy in memory."""


def base():
    return classifier(mlp(WIDTH, 2, dropout=0.1), torch.optim.SGD, batches(4, 128, WIDTH))


def backward(model, x, y):
    (loss := nn.functional.cross_entropy(model(x), y)).backward()
    return loss.detach()


def scheduled(make):
    def loop_of(too_much):
        loop = base()
        schedule, step = make(loop.state[1]), loop.step
        advance = schedule.step
        arguments = (1.0,) if isinstance(schedule, lr_scheduler.ReduceLROnPlateau) else ()
        loop.step, loop.extra = lambda x, y: (step(x, y), advance(*arguments), too_much()), schedule.state_dict
        return loop

    return loop_of


def in_turn(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


def written(body):
    def loop_of(too_much):
        loop, table = base(), torch.ones(2**15)
        step = lambda x, y: body(*loop.state, table, x, y, too_much)  # noqa: E731
        return Loop(step, loop.state, loop.batches, extra=lambda: table)

    return loop_of


@written
def drops_gradients_first(model, optimizer, _, x, y, too_much):
    optimizer.zero_grad()
    too_much()
    backward(model, x, y).item()
    optimizer.step()


@written
def accumulates(model, optimizer, _, x, y, too_much):
    backward(model, x, y)
    too_much()


@written
def accumulates_and_logs(model, optimizer, _, x, y, too_much):
    return backward(model, x, y).item(), too_much()


@written
def writes_a_table(model, optimizer, table, x, y, too_much):
    table.add_(backward(model, x, y))
    too_much()


def scales_its_loss(too_much):
    loop, scaler = base(), torch.amp.GradScaler("cpu")
    model, optimizer = loop.state

    def step(x, y):
        scaler.scale(nn.functional.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        too_much()
        scaler.update()
        optimizer.zero_grad()

    return Loop(step, loop.state, loop.batches, extra=lambda: scaler.get_scale())


@written
def reads_what_it_has_written(model, optimizer, table, x, y, too_much):
    loss = nn.functional.cross_entropy(model(x.div_(2)), y)
    assert loss.isfinite()
    too_much()
    loss.backward()


@written
def ends_a_segment(model, optimizer, table, x, y, too_much):
    backward(model, x, y)
    float(nn.utils.clip_grad_norm_(model.parameters(), 0.1) + model[0].weight.grad.sum())
    too_much()


LOOPS = {
    "one cycle": scheduled(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 9)),
    "schedules in turn": scheduled(in_turn),
    "a plateau": scheduled(lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)),
    "dropped gradients": drops_gradients_first,
    "accumulation": accumulates,
    "accumulation with a log": accumulates_and_logs,
    "a table": writes_a_table,
    "a scaler": scales_its_loss,
}
ON_NEW_WORK = {"a write that is read": reads_what_it_has_written, "a later segment": ends_a_segment}


def refused_once(name, at):
    """The outcome, and the refusal. The refused call asks for a tensor that is over the budget."""
    refusing, refusals = [], []

    def wrap(loop):
        step, calls = lowtide.optimize(loop.step, *loop.state, budget=BUDGET, timeout=0.05), iter(range(9))

        def call(*batch):
            if next(calls) == at:
                before = snapshot(loop)
                refusing.append(True)
                with pytest.raises(lowtide.BudgetError) as refusal:
                    step(*batch)
                refusing.clear(), refusals.append(str(refusal.value))
                assert_same(snapshot(loop), before)
            return step(*batch)

        return call

    def make():
        return (LOOPS | ON_NEW_WORK)[name](lambda: refusing and kept.append(torch.ones(2**23)))

    kept = []
    assert_same(run(make, wrap)[0], run(make, lambda loop: loop.step)[0])
    return refusals[0]


@pytest.mark.parametrize(
    ("name", "at"), [*((name, at) for name in LOOPS for at in (0, 3)), *((n, 0) for n in ON_NEW_WORK)]
)
def test_a_refusal_changes_nothing_and_the_run_goes_on_as_eagers(name, at):
    assert "as before the call. The step's other Python has run" in refused_once(name, at)


def test_gradients_from_before_an_earlier_segment_are_put_back(either_tracker):
    assert "as before the call" in refused_once("a later segment", 1)


def test_a_parameter_that_a_refused_call_froze_learns_again():
    model = mlp()
    with pytest.raises(lowtide.BudgetError):
        lowtide.optimize(lambda x: model.requires_grad_(False)(x), model, budget=100)(torch.ones(1, 32))
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_refusal_says_so_where_there_was_no_room_for_a_copy(monkeypatch):
    monkeypatch.setattr(undo, "MAX_FILED_BYTES", 0)
    loop = reads_what_it_has_written(lambda: kept.append(torch.ones(2**23)))
    kept = []
    with pytest.raises(lowtide.BudgetError, match="written to other tensors in place"):
        lowtide.optimize(loop.step, *loop.state, budget=BUDGET, timeout=0.05)(*loop.batches[0])
