"""`static=True` runs the Python only until a plan exists, and still gives eager's bits."""

import pytest
import torch

import lowtide
from tests.loops import assert_trains_as_eager, batches, classifier, mlp
from tests.runtime import test_loops as loops


@pytest.mark.parametrize(
    "make",
    [
        *(loops.dropout, loops.batch_norm_called_twice, loops.schedule_and_reload, loops.accumulation_across_calls),
        *(loops.zeroed_gradients_and_a_closure, loops.autocast, loops.adversaries_with_an_average),
        *(loops.tied_frozen_and_unused, loops.custom_function_and_own_checkpoints, loops.short_batch_then_eval),
        *(loops.views_of_a_dataset, loops.gradient_of_the_input, loops.optimizer_in_backward),
    ],
)
def test_a_static_loop_trains_as_eager(make):
    def longer():
        loop = make()
        loop.batches = loop.batches * (1 if len(loop.batches) > 4 else 2)
        return loop

    assert_trains_as_eager(longer, static=True, timeout=0.1)


def test_the_python_runs_again_only_for_other_layouts_or_plain_arguments():
    runs = []
    step = lowtide.optimize(lambda x, scale: runs.append(scale) or {"y": x * scale}, static=True)
    found = [
        step(torch.full((n,), 1.0 + at), s)["y"].sum() for at, (n, s) in enumerate([(1, 2), (1, 2), (2, 2), (1, 3)])
    ]
    assert (found, runs) == ([2, 4, 12, 12], [2, 2, 3])


def test_a_static_step_with_an_optimizer_that_was_not_named_is_still_followed():
    def make():
        loop = classifier(data=batches(5))
        loop.state, loop.extra = loop.state[:1], loop.state[1].state_dict
        return loop

    assert_trains_as_eager(make, static=True, timeout=0.1)


def test_a_wrapper_that_counts_its_steps_is_still_followed():
    class Counting(torch.optim.Optimizer):
        def __init__(self, parameters):
            self.inner, self.count = torch.optim.Adam(parameters), 0
            super().__init__(self.inner.param_groups, {})

        def step(self):
            self.count += 1
            self.inner.step()

    def make():
        loop = classifier(optimizer=Counting, data=batches(5))
        loop.extra = lambda: loop.state[1].count
        return loop

    assert_trains_as_eager(make, static=True, timeout=0.1)


def test_a_static_step_spills_and_needs_one_solve():
    make = lambda: classifier(mlp(dropout=0.2), torch.optim.Adam, batches(5))  # noqa: E731
    assert assert_trains_as_eager(make, static=True, budget="min", spill=True).solves == 1


def test_a_static_step_is_followed_again_once_its_sizes_are_forgotten():
    step = lowtide.optimize(lambda x: x.sin().cumsum(0), static=True)
    step(torch.ones(3))
    step._runner._programs.forget()
    for length in (5, 3):
        assert torch.equal(step(x := torch.ones(length)), x.sin().cumsum(0))
