"""Python state around a step is never frozen: a change brings a new plan, and nothing else does."""

import contextvars
import functools
import itertools
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import lowtide
from lowtide.runtime import step as step_module
from tests.loops import Loop, assert_trains_as_eager, batches, classifier, mlp, training

SCALE = 1.0
pytestmark = pytest.mark.filterwarnings("ignore:lowtide keeps planning")


class Scaled(nn.Module):
    gain = 1.0

    def forward(self, x):
        return x * SCALE * self.gain


def scaled_by(read, change):
    model = nn.Sequential(Scaled(), mlp(depth=1, dropout=0.1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = training(optimizer, lambda x, y: functional.cross_entropy(model(x), y) * read())
    return Loop(step, (model, optimizer), batches(rows=8), lambda index: change(model, index + 2.0))


def closure_number():
    weight = 1.0

    def change(_, value):
        nonlocal weight
        weight = value

    return scaled_by(lambda: weight, change)


def rebound_tensor():
    holder = types.SimpleNamespace(weight=torch.tensor(1.0))
    return scaled_by(lambda: holder.weight, lambda _, value: setattr(holder, "weight", torch.tensor(value)))


def nested_config():
    config = {"loss": [types.SimpleNamespace(weight=1.0)]}
    return scaled_by(lambda: config["loss"][0].weight, lambda _, value: setattr(config["loss"][0], "weight", value))


def computed_name():
    config, part = types.SimpleNamespace(loss_weight=1.0), "loss"
    return scaled_by(lambda: getattr(config, f"{part}_weight"), lambda _, value: setattr(config, "loss_weight", value))


def late_attribute():
    config = types.SimpleNamespace()
    return scaled_by(lambda: getattr(config, "weight", 1), lambda _, value: setattr(config, "weight", value))


def frozen_inside():
    loop = classifier(mlp(depth=1))
    step, model = loop.step, loop.state[0]
    loop.step = lambda x, y: (step(x, y), model[0].requires_grad_(False).eval())[0]
    loop.extra = lambda: [model[0].training, *(parameter.requires_grad for parameter in model.parameters())]
    return loop


def parameter_attribute():
    loop = scaled_by(lambda: weight.scale, lambda _, value: setattr(weight, "scale", value))
    weight = loop.state[0][1][0].weight
    weight.scale = 1.0
    return loop


def dataset_attribute():
    data = torch.utils.data.TensorDataset(torch.ones(1))
    data.weight = 1.0
    return scaled_by(lambda: data.weight, lambda _, value: setattr(data, "weight", value))


def context_variable():
    variable = contextvars.ContextVar("weight", default=1.0)
    return scaled_by(lambda: variable.get(), lambda _, value: variable.set(value))


def seed_that_is_already_set():
    np.random.seed(0)
    return scaled_by(lambda: np.random.seed(0) or 1, lambda *_: np.random.rand())


def memoized_mask():
    mask = functools.cache(lambda: torch.full((), 2.0))
    loop = scaled_by(lambda: mask(), lambda *_: None)
    loop.extra = mask
    return loop


def scripted_model_switched_to_eval():
    loop = classifier(torch.jit.script(mlp(depth=1, dropout=0.5)))
    loop.between = lambda _: loop.state[0].eval()
    return loop


def metrics_filtered_by_type():
    loop = classifier(mlp(depth=1))
    step = loop.step
    loop.step = lambda x, y: [n for n in (step(x, y).item() / 2, y.sum().item(), None) if isinstance(n, int | float)]
    return loop


def numpy_array():
    array = np.ones(1, np.float32)
    return scaled_by(lambda: torch.tensor(array).sum() + float(array[0]), lambda _, value: array.fill(value))


def global_read_by_the_model():
    globals()["SCALE"] = 1.0
    return scaled_by(lambda: 1, lambda _, value: globals().update(SCALE=value))


def class_attribute():
    Scaled.gain = 1.0
    return scaled_by(lambda: 1, lambda _, value: setattr(Scaled, "gain", value))


def instance_attribute_that_hides_the_class():
    return scaled_by(lambda: 1, lambda model, value: setattr(model[0], "gain", value))


def dropout_rate():
    return scaled_by(lambda: 1, lambda model, value: setattr(model[1][2], "p", value / 10))


def forward_hook():
    return scaled_by(lambda: 1, lambda model, value: model[0].register_forward_hook(lambda *seen: seen[2] * value))


def gradient_hook():
    return scaled_by(lambda: 1, lambda model, value: model[1][0].weight.register_hook(lambda grad: grad * value))


def python_random():
    random.seed(1)
    np.random.seed(2)
    own = np.random.default_rng(3)
    return scaled_by(lambda: random.random() + np.random.rand() + own.random(), lambda *_: None)


def counter_inside():
    count = 0

    def read():
        nonlocal count
        count += 1
        return count

    loop = scaled_by(read, lambda *_: None)
    loop.extra = lambda: count
    return loop


def scheduler_inside():
    loop = classifier(mlp(depth=1), data=batches(5, rows=8))
    schedule, step = torch.optim.lr_scheduler.StepLR(loop.state[1], 2), loop.step
    loop.step, loop.extra = lambda x, y: (step(x, y), schedule.step(), schedule.get_last_lr()), schedule.state_dict
    return loop


def rate_set_inside():
    loop = classifier(mlp(depth=1))
    step, optimizer = loop.step, loop.state[1]

    def warmed_up(x, y, rate):
        optimizer.param_groups[0]["lr"] = rate
        return step(x, y)

    return Loop(warmed_up, loop.state, [(*loop.batches[0], rate) for rate in (0.1, 0.2, 0.1, 0.2)])


def log_and_edited_argument():
    loop, log = classifier(mlp(depth=1)), []
    step, totals = loop.step, {"loss": torch.zeros(())}

    def logged(x, y, sums):
        loss = step(x, y)
        log.append(loss.item())
        sums["loss"] = sums["loss"] + loss

    return Loop(logged, loop.state, [(*batch, totals) for batch in loop.batches], extra=lambda: log)


def seeded_inside():
    def read():
        with torch.random.fork_rng():
            torch.manual_seed(7)
            fixed = torch.rand(())
        return fixed + torch.rand(()) + torch.rand((), generator=torch.Generator().manual_seed(3))

    return scaled_by(read, lambda *_: None)


@pytest.mark.parametrize(
    "make",
    [
        *(closure_number, rebound_tensor, nested_config, numpy_array, global_read_by_the_model, class_attribute),
        *(instance_attribute_that_hides_the_class, dropout_rate, forward_hook, gradient_hook, python_random),
        *(counter_inside, scheduler_inside, rate_set_inside, log_and_edited_argument, seeded_inside),
        *(computed_name, late_attribute, frozen_inside, parameter_attribute, dataset_attribute, context_variable),
        *(seed_that_is_already_set, memoized_mask, scripted_model_switched_to_eval, metrics_filtered_by_type),
    ],
)
def test_python_state_is_followed(make):
    assert_trains_as_eager(make)


def counted(function):
    """The function, and a way to learn how often it ran that a plan cannot see."""
    calls = itertools.count()

    def wrapper(*args):
        next(calls)
        return function(*args)

    return wrapper, lambda: next(calls)


def test_a_schedule_and_an_unread_counter_bring_no_new_plan():
    class Trainer:
        def __init__(self):
            self.loop, self.steps_done = classifier(optimizer=torch.optim.AdamW), 0

        def step(self, x, y):
            return self.loop.step(x, y)

    trainer = Trainer()
    function, runs = counted(trainer.step)
    schedule = torch.optim.lr_scheduler.OneCycleLR(trainer.loop.state[1], 0.1, total_steps=9)
    step = lowtide.optimize(function, *trainer.loop.state)
    for _ in range(8):
        step(*trainer.loop.batches[0])
        schedule.step()
        trainer.steps_done += 1
    assert runs() == 1


@pytest.mark.parametrize("length", [0, 30_000])
def test_a_log_that_is_only_appended_to_brings_no_new_plan(length):
    history = [0.0] * length
    function, runs = counted(lambda x: history.append(x.sum().item()))
    step = lowtide.optimize(function)
    for number in range(3):
        step(torch.full((2,), float(number)))
    assert (history[length:], runs()) == ([0, 2, 4], 1)


def test_a_global_hook_that_is_added_later_takes_effect():
    step = lowtide.optimize(nn.ReLU())
    step(torch.ones(1))
    with nn.modules.module.register_module_forward_hook(lambda *seen: seen[2] * 3):
        assert step(torch.ones(1)).item() == 3


def test_varying_shapes_warn_once_by_name_and_old_plans_are_dropped(monkeypatch):
    monkeypatch.setattr(step_module, "MAX_PLANS", 3)
    function, runs = counted(lambda batch: batch["x"].sin())
    step = lowtide.optimize(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (*range(1, 9), 8, 7, 6, 1):
            step({"x": torch.ones(rows)})
    (warning,) = caught
    assert "the shape of args[0]['x'] varies" in str(warning.message)
    assert runs() == 9


def test_arguments_that_come_to_share_memory_get_their_own_plan():
    def function(a, b):
        a.add_(1)
        return b * 2

    step, x = lowtide.optimize(function), torch.ones(4)
    assert step(torch.ones(4), x).tolist() == [2] * 4
    assert step(x, x).tolist() == [4] * 4


def test_a_plan_keeps_no_input_alive():
    loop = classifier()
    step = lowtide.optimize(loop.step, *loop.state)
    x, y = batches(1)[0]
    gone = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
    step(x, y)
    del x
    assert gone.expired()
