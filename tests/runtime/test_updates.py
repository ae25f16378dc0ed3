from functools import partial

import pytest
import torch
from torch import nn, optim

import lowtide
from tests.loops import assert_same, assert_trains_as_eager, batches, classifier, mlp, run

OPTIMIZERS = {
    **{name: getattr(optim, name) for name in ("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW")},
    **{name: getattr(optim, name) for name in ("ASGD", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")},
    "fused": partial(optim.AdamW, fused=True),
    "foreach": partial(optim.Adam, foreach=True, amsgrad=True, weight_decay=0.1),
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
