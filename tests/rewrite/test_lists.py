import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lowtide
from lowtide.planning.recording import record
from tests.loops import Loop, assert_same, assert_trains_as_eager, batches, mlp


def test_clipping_with_lists_needs_no_more_than_without():
    def lowest_bytes(foreach):
        def make():
            optimizer = torch.optim.SGD((model := mlp(256, 12)).parameters(), 0.1)

            def step(x, _):
                model(x).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=foreach)
                optimizer.step()
                optimizer.zero_grad()

            return Loop(step, (model, optimizer), batches(2, 4, 256))

        return assert_trains_as_eager(make, budget="4500KiB", timeout=3).plan.peak_bytes

    assert max(lowest_bytes(True), lowest_bytes(False)) < 2 * 12 * 256 * 256 * 4


@settings(max_examples=8)
@given(st.lists(st.sampled_from([3, 20_000, 40_001]), min_size=2, max_size=5))
def test_parts_give_the_bits_of_the_whole_list(sizes):
    def work(*tensors):
        scaled = torch._foreach_mul(list(tensors), [1.5 + at for at in range(len(tensors))])
        torch._foreach_addcmul_(scaled, list(tensors), scaled[::-1] if len(set(sizes)) == 1 else scaled, value=0.1)
        found = torch.zeros(1)
        torch._amp_foreach_non_finite_check_and_unscale_(scaled, found, torch.full((1,), 0.5))
        return [*scaled, *torch._foreach_norm(scaled), found]

    tensors = [torch.randn(size) for size in sizes]
    tensors[0][0] = float("inf")
    assert_same(*(list(enumerate(each(*tensors))) for each in (lowtide.optimize(work, timeout=1), work)))
    parts = [each for each in record(work, (), tensors, {}).operators if "norm" in each.target]
    first = next((at for at in range(len(sizes)) if sum(sizes[: at + 1]) >= 2**14), len(sizes))
    assert len(parts) == 1 + sum(size >= 2**14 for size in sizes[first + 1 :])
