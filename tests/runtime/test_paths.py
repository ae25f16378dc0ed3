"""Random programs that branch, read values, keep tensors, raise and change state do all that eager does."""

import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import lowtide
from lowtide.runtime import run as running
from lowtide.runtime import speculation
from tests.loops import Loop, assert_same, batches, run

pytestmark = pytest.mark.filterwarnings("ignore:lowtide has planned")
EXAMPLES = int(os.environ.get("LOWTIDE_TEST_EXAMPLES", 30))


class Stop(Exception):
    pass


class Program:
    """Each move takes the hidden tensor and the call's number, and returns the next hidden tensor."""

    def __init__(self):
        self.model = nn.ModuleDict({"a": nn.Linear(32, 32), "b": nn.Linear(32, 32), "norm": nn.BatchNorm1d(32)})
        self.model.register_buffer("average", torch.zeros(32))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.kept, self.total, self.carried, self.scale = [], torch.zeros(()), torch.ones(32), 1.0

    def layer(self, h, _):
        return self.model.a(h).tanh()

    def other_layer_in_place(self, h, _):
        return self.model.b(h).relu_() + h

    def norm(self, h, _):
        return self.model.norm(h) if len(h) > 1 else h

    def dropout(self, h, _):
        return functional.dropout(h, 0.3) + torch.randn(32)

    def changing_number(self, h, call):
        self.scale *= 0.9
        return h * self.scale + call

    def branch_on_a_value(self, h, call):
        return self.layer(h, call) if h[0, 0] > 0 else h.sin()

    def number_from_a_value(self, h, _):
        return h / (1 + h.abs().max().item())

    def shape_from_values(self, h, _):
        return torch.cat([h[:1], h[h[:, 1] > 0.9]])

    def keep(self, h, _):
        self.kept.append(h.detach()[0])
        return h

    def log(self, h, _):
        self.kept.append(str(h.detach().sum(0)[:3]))
        return h

    def through_numpy(self, h, _):
        own = h.detach() * 2
        own.numpy()[0] = 1
        return h + own

    def add_to_a_total(self, h, _):
        self.total += h.detach().mean()
        return h

    def use_the_total(self, h, _):
        return h + self.total.tanh()

    def read_the_total(self, h, _):
        self.kept.append(float(self.total))
        return h

    def write_a_buffer(self, h, _):
        out = h - self.model.average
        self.model.average.lerp_(h.detach().mean(0), 0.5)
        return out

    def carry(self, h, _):
        out, self.carried = h + self.carried, h.detach().mean(0)
        return out

    def write_through_a_view(self, h, _):
        own = h + 1
        before = own.mean()
        own[:, ::2].mul_(0.5)
        return own + before

    def backward(self, h, _):
        if h.requires_grad:
            h.square().mean().backward()
        return h.detach()

    def read_a_gradient(self, h, _):
        self.kept.append(None if (gradient := self.model.a.bias.grad) is None else gradient.norm().item())
        return h

    def update(self, h, call):
        h = self.backward(h, call)
        self.optimizer.step()
        return h

    def drop_gradients(self, h, call):
        self.optimizer.zero_grad(set_to_none=call % 3 != 2)
        return h

    def reseed(self, h, call):
        self.kept.append(torch.get_rng_state()[:40].clone())
        torch.manual_seed(call)
        return h

    def fail(self, h, _):
        raise Stop

    def leave(self, h, _):
        return None


MOVES = [name for name in vars(Program) if not name.startswith("_")]
ROWS = 16, 16, 13, 21, 22, 7
CALLS = len(ROWS)
ALWAYS = 2**CALLS - 1


def loop_of(moves):
    program = Program()

    def step(x, call):
        for name, when in moves:
            if when >> call & 1 and (x := getattr(program, name)(x, call)) is None:
                return "left"
        return x.detach()

    data = [(x[: ROWS[call]], call) for call, (x, _) in enumerate(batches(CALLS, rows=max(ROWS)))]
    extra = lambda: (program.kept, program.total, program.carried, program.scale)  # noqa: E731
    return Loop(step, (program.model, program.optimizer), data, extra=extra)


def surviving(step):
    def call(*batch):
        try:
            return step(*batch)
        except Stop:
            return "raised"

    return call


calls = st.one_of(st.just(ALWAYS), st.integers(0, ALWAYS))
moves = st.tuples(st.sampled_from(MOVES[:-2]), calls) | st.tuples(st.sampled_from(MOVES), st.integers(0, ALWAYS))


@settings(max_examples=EXAMPLES)
@given(
    st.lists(moves, min_size=3, max_size=8),
    st.lists(moves, max_size=4),
    st.sampled_from([{}, {"budget": "min"}, {"budget": "min", "spill": True}]),
    st.booleans(),
)
def test_a_random_program_does_what_eager_does(before, after, options, is_quick):
    program = [("layer", ALWAYS), *before, ("update", ALWAYS), *after]
    expected, _ = run(lambda: loop_of(program), lambda loop: surviving(loop.step))
    with pytest.MonkeyPatch.context() as patch:
        for module in (speculation, running):  # so that plans are far along when the Python leaves their path
            patch.setattr(module, "LAUNCH_EVERY", 2)
        patch.setattr(running, "_LAUNCH_GROWTH", {False: 0})
        if is_quick:
            patch.setattr("lowtide.planning.payoff._FREE_VISITS", 0)
        planned = lambda loop: surviving(lowtide.optimize(loop.step, *loop.state, timeout=0.02, **options))  # noqa: E731
        found, _ = run(lambda: loop_of(program), planned)
    assert_same(found, expected)
