"""A step's Python runs once at every call, so it sees all state as eager does."""

import contextlib
import contextvars
import functools
import itertools
import queue
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import horizontal_flip

import lowtide
from tests.loops import Loop, assert_trains_as_eager, batches, classifier, mlp, training

SCALE = 1.0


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


def test_batches_come_from_an_iterator_or_a_queue():
    waiting, loader = queue.Queue(), iter(torch.utils.data.DataLoader(torch.arange(1.0, 7), batch_size=1))
    step = lowtide.optimize(lambda: sum(itertools.islice(loader, 2)) * waiting.get())
    for number in (1, 10, 100):
        waiting.put(torch.tensor(number))
    assert [step().item() for _ in range(3)] == [3, 70, 1100]
    assert step.solves == 1


def test_a_schedule_a_counter_a_log_and_changing_numbers_bring_no_new_plan():
    def make():
        loop, log = classifier(optimizer=torch.optim.AdamW, data=batches(8)), []
        model, optimizer = loop.state
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        random.seed(0)

        def step(x, y):
            share = random.betavariate(2, 2)
            loss = functional.cross_entropy(model(torch.lerp(x, x.flip(0), share)), y, label_smoothing=share / 9)
            (loss / (len(log) + 2)).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            log.append(loss.detach() + torch.tensor(share))

        return Loop(step, loop.state, loop.batches, extra=lambda: log)

    assert assert_trains_as_eager(make, budget="min").solves == 1


def test_the_step_sees_its_own_arguments():
    boxes = tv_tensors.BoundingBoxes(torch.tensor([[1.0, 2, 5, 6]]), format="XYXY", canvas_size=(20, 20))
    flipped = lowtide.optimize(horizontal_flip)(boxes)
    assert (type(flipped), flipped.tolist()) == (tv_tensors.BoundingBoxes, [[15, 2, 19, 6]])
    assert lowtide.optimize(lambda given: given is boxes)(boxes)


def test_overlapping_arguments_are_written_as_in_eager():
    def function(a, b):
        tripled = b * 3
        return (a.mul_(2) + tripled) * b.sum()

    step, first, second = lowtide.optimize(function), torch.ones(4), torch.ones(4)
    assert (step(first[:2], first[2:]).tolist(), step(second[:2], second[1:3]).tolist()) == ([10, 10], [15, 15])


@pytest.mark.parametrize(
    "context",
    [
        lambda: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        lambda: torch.autocast("cpu", torch.bfloat16, cache_enabled=False),
        lambda: torch.autograd.graph.saved_tensors_hooks(lambda x: x.bfloat16(), lambda x: x.float()),
        lambda: torch.autograd.graph.save_on_cpu(),
    ],
)
def test_a_context_inside_the_step_takes_effect_at_the_calls_that_enter_it(context):
    def make():
        model, calls = nn.Conv2d(8, 8, 3, padding=1), itertools.count()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def loss_of(x):
            with context() if next(calls) % 2 else contextlib.nullcontext():
                hidden = model(model(x).sin())
            return model(hidden.float()).square().mean()

        return Loop(training(optimizer, loss_of), (model, optimizer), [(torch.randn(4, 8, 16, 16),)] * 4)

    assert_trains_as_eager(make, budget="min", timeout=0.2)


def test_a_global_hook_that_is_added_later_takes_effect():
    step = lowtide.optimize(nn.ReLU())
    step(torch.ones(1))
    with nn.modules.module.register_module_forward_hook(lambda *seen: seen[2] * 3):
        assert step(torch.ones(1)).item() == 3


def test_paths_that_keep_changing_need_few_searches_and_old_plans_are_dropped(monkeypatch):
    monkeypatch.setattr("lowtide.runtime.programs.MAX_PROGRAMS", 3)
    step = lowtide.optimize(lambda x, count: sum([x] * count))
    assert [step(torch.ones(()), count).item() for count in (*range(1, 30), 1)] == [*range(1, 30), 1]
    assert step.solves <= 8 and len(step._runner._programs._path_ends) == 3


def test_one_warning_comes_if_planning_takes_much_of_a_run(monkeypatch):
    monkeypatch.setattr("lowtide.runtime.runner._NOTICEABLE_S", 0)
    monkeypatch.setattr("lowtide.runtime.runner._MOST_OWN_SHARE", 0.01)
    step = lowtide.optimize(lambda x, count: sum([x] * count))
    with pytest.warns(UserWarning, match="keeps changing") as caught:
        for count in range(1, 70):
            step(torch.ones(()), count)
    assert len(caught) == 1
    steady = lowtide.optimize(torch.sin)
    with warnings.catch_warnings(action="error"):
        for _ in range(70):
            steady(torch.ones(()))


def test_integers_that_change_at_each_call_need_no_new_plan():
    step = lowtide.optimize(lambda x, n: x.roll(n) + torch.arange(n, n + 4) + torch.randint(n, n + 1, (4,)))
    assert [step(torch.arange(4), n)[0].item() for n in range(1, 5)] == [5, 6, 7, 8]
    assert step.solves == 1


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
