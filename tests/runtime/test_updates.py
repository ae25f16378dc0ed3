from functools import partial
from importlib import import_module

import accelerate
import pytest
import torch
from torch import nn, optim

import lowtide
from tests.loops import Loop, assert_same, assert_trains_as_eager, batches, classifier, mlp, run

OPTIMIZERS = {
    **{name: getattr(optim, name) for name in ("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW")},
    **{name: getattr(optim, name) for name in ("ASGD", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")},
    "fused": partial(optim.AdamW, fused=True),
    "foreach": partial(optim.Adam, foreach=True, amsgrad=True, weight_decay=0.1),
    "nesterov": lambda p: optim.SGD([{"params": [next(p)], "momentum": 0}, {"params": p}], 0.1, 0.9, nesterov=True),
    "integer_beta": lambda p: optim.Adam([{"params": [next(p)], "betas": (0, 0.99)}, {"params": p}]),
    "tensor_rate": lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.01)),
}


def matrices_only():
    return nn.Sequential(nn.Linear(32, 48, bias=False), nn.Tanh(), nn.Linear(48, 4, bias=False))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_gives_eagers_bits(name):
    assert_trains_as_eager(lambda: classifier(matrices_only(), OPTIMIZERS[name]), budget="min", spill=True, timeout=0.3)


class Normalized(optim.Optimizer):
    """Couples all parameters through one norm, draws noise, and replaces its state tensors."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        norm = sum(float(p.grad.square().sum()) for p in parameters) ** 0.5
        for p in parameters:
            self.state[p]["mean"] = 0.9 * self.state[p].get("mean", 0) + p.grad / norm
            p.sub_(self.state[p]["mean"] + 0.01 * torch.randn_like(p), alpha=self.param_groups[0]["lr"])


class Wrapper(optim.Optimizer):
    """Cannot be built from a list of parameters, as Lookahead cannot."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.state = inner, inner.state

    def step(self):
        self.inner.step()


@pytest.mark.parametrize("make", [Normalized, lambda parameters: Wrapper(optim.Adam(parameters))])
def test_a_third_party_optimizer_sees_all_gradients_at_once(make):
    assert_trains_as_eager(lambda: classifier(mlp(dropout=0.2), make), budget="min")


def test_an_optimizer_may_assign_new_tensors_to_data_and_grad():
    class Assigning(optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.grad = p.grad.sign()
                p.data = p.data - 0.01 * p.grad

    def make():
        loop = classifier(optimizer=Assigning)
        model, optimizer = loop.state

        def step(x, _):
            model(x).sum().backward()
            optimizer.step()
            return model[0].weight.sum()

        loop.step = step
        return loop

    assert_trains_as_eager(make)


def test_a_subclass_sees_the_flag_that_the_step_has_just_set():
    class Gated(optim.Adam):
        def step(self):
            return super().step() if self.open else None

    def make():
        loop = classifier(optimizer=Gated, data=[(*batch, at % 2) for at, batch in enumerate(batches(5))])
        step, optimizer = loop.step, loop.state[1]
        loop.step = lambda x, y, is_open: setattr(optimizer, "open", is_open) or step(x, y)
        return loop

    assert_trains_as_eager(make)


def test_a_step_that_is_replaced_by_a_partial_is_planned():
    def make():
        loop, calls = classifier(optimizer=optim.Adam), []
        optimizer = loop.state[1]
        optimizer.step = partial(lambda step, word: calls.append(word) or step(), optimizer.step, "called")
        loop.extra = lambda: calls
        return loop

    assert_trains_as_eager(make, budget="min")


def test_sparse_gradients_are_updated_as_in_eager():
    def make():
        model = nn.Sequential(nn.Embedding(50, 4, sparse=True))
        return classifier(model, optim.SparseAdam, [(torch.randint(50, (9,)), torch.randint(4, (9,)))] * 3)

    assert_trains_as_eager(make)


def test_the_step_can_read_the_state_that_its_first_update_made():
    def make():
        loop = classifier(optimizer=optim.Adam)
        step, (model, optimizer) = loop.step, loop.state
        loop.step = lambda x, y: (step(x, y), optimizer.state[model[0].bias]["exp_avg"].norm())
        return loop

    assert_trains_as_eager(make)


def test_accelerates_loop_updates_at_eagers_calls_and_its_state_counts_in_the_first_plan():
    def make():
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
        model = mlp(dropout=0.1)
        model, optimizer = accelerator.prepare(model, optim.AdamW(model.parameters()))

        def step(x, y):
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
            return model[0].bias.detach().clone()

        return Loop(step, (model, optimizer), batches(12, rows=1))

    step = assert_trains_as_eager(make, budget="min", timeout=0.3)
    assert step.solves <= 5  # three kinds of call, and two of them also before there is optimizer state
    loop = make()
    first = lowtide.optimize(loop.step, *loop.state)
    for batch in loop.batches[:4]:
        first(*batch)
    assert first.plan.peak_bytes > 4 * sum(parameter.nbytes for parameter in loop.state[0].parameters())


def test_updates_are_grouped_as_far_as_the_budget_allows(monkeypatch):
    def calls_for(budget):
        loop, sizes = classifier(mlp(64, depth=8), optim.Adam, batches(1, rows=1, width=64)), []
        step = lowtide.optimize(loop.step, *loop.state, budget=budget, timeout=1)
        step(*loop.batches[0])
        with monkeypatch.context() as patch:
            patch.setattr(import_module("torch.optim.adam"), "adam", lambda given, *_, **__: sizes.append(len(given)))
            step(*loop.batches[0])
        assert sum(sizes) == 18
        return len(sizes), step.plan.arena_peak_bytes

    (many, lowest_bytes), (few, _) = calls_for(None), calls_for("1GiB")
    some, middle_bytes = calls_for(lowest_bytes + 100_000)
    assert few <= some < many <= 18 and few <= 3
    assert middle_bytes <= lowest_bytes + 100_000


def test_a_step_hook_runs_once_a_step():
    def make():
        loop, calls = classifier(), []
        loop.state[1].register_step_post_hook(lambda optimizer, *_: calls.append(len(optimizer.state)))
        loop.extra = lambda: calls
        return loop

    assert_trains_as_eager(make)


def test_groups_keep_their_own_options_and_can_be_added_between_steps():
    def make():
        model = mlp()
        groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[3].parameters(), "weight_decay": 0}]
        loop = classifier(model, lambda _: optim.AdamW(groups))
        loop.between = lambda index: index or loop.state[1].add_param_group({"params": model[6].parameters()})
        return loop

    assert_trains_as_eager(make)


def test_new_state_is_listed_in_eagers_order():
    loop = classifier(optimizer=optim.Adam)
    lowtide.optimize(loop.step, *loop.state)(*loop.batches[0])
    assert list(map(id, loop.state[1].state)) == list(map(id, loop.state[0].parameters()))


def test_the_promise_counts_state_before_it_exists():
    model = nn.Linear(1000, 3000, bias=False)  # large enough to be sized from a few of its rows
    loop = classifier(model, optim.Adam, batches(1, rows=1, width=1000))
    step = lowtide.optimize(loop.step, *loop.state)
    step(*loop.batches[0])
    weight_bytes = 12_000_000
    # The weight, its gradient, two moments, and the two temporaries of sqrt(v) / c.
    assert step.plan.peak_bytes == pytest.approx(6 * weight_bytes, abs=10_000)


def test_lbfgs_runs_inside_the_step():
    def make():
        loop = classifier(mlp(depth=1), partial(optim.LBFGS, max_iter=2), batches(2))
        model, optimizer = loop.state

        def closure(x, y):
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(x), y)).backward()
            return loss.detach()

        loop.step = lambda x, y: optimizer.step(partial(closure, x, y))
        return loop

    assert_trains_as_eager(make, timeout=0.1)


def test_lbfgs_runs_a_planned_closure():
    def train(planned):
        def wrap(loop):
            model, optimizer = loop.state

            def closure(x, y):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(x), y)
                loss.backward()
                return loss.detach()

            evaluate = lowtide.optimize(closure, model) if planned else closure
            return lambda x, y: optimizer.step(partial(evaluate, x, y))

        return run(lambda: classifier(optimizer=partial(optim.LBFGS, max_iter=3)), wrap)[0]

    assert_same(train(planned=True), train(planned=False))
