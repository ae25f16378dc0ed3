"""A GPU's memory, costs, graphs and compiled kernels. Each public function is a check."""

import gc
import logging
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

import lowtide
from lowtide.device.cuda_graph import Capture
from lowtide.device.find import require_device
from lowtide.measure.allocator import allocator_figures
from lowtide.measure.profile import ProfileSettings, profile
from lowtide.planning.recording import record
from tests.device.loops import MIB, on, scale, wide
from tests.loops import assert_same, assert_trains_as_eager, batches, mlp, run, training


def the_peak_is_within_the_promise(device):
    for options in ({}, {"budget": "60%"}, {"budget": "min", "spill": True}):
        loop, meter = wide(device), require_device(device).peak_meter()
        step = lowtide.optimize(loop.step, *loop.state, timeout=2, **options)
        step(*loop.batches[0])
        meter.forget_peak()
        step(*loop.batches[1])
        # The allocator does not split off less than 1 MiB; the CPU's meter also sees Python's own objects.
        assert meter.peak_bytes <= 1.02 * step.plan.arena_peak_bytes + 16 * MIB, (options, meter.peak_bytes, step.plan)


def a_static_step_gives_eagers_bits(device):
    assert assert_trains_as_eager(lambda: on(device, mlp(dropout=0.2), batches(5)), static=True).solves == 1


@contextmanager
def _logged():
    lines, log, handler = [], logging.getLogger("lowtide"), logging.Handler()
    handler.emit, level = lambda record: lines.append(record.getMessage()), log.level
    log.addHandler(handler), log.setLevel(logging.INFO)
    try:
        yield lines
    finally:
        log.removeHandler(handler), log.setLevel(level)


def a_cuda_graph_gives_eagers_bits_with_new_inputs_draws_and_learning_rates(device):
    def make(optimizer):
        layers = [nn.TransformerEncoderLayer(128, 2, 256, dropout=0.1, batch_first=True) for _ in range(3)]
        model = nn.Sequential(nn.BatchNorm1d(128), *layers)
        loop = on(device, model, [(torch.randn(4 * scale(device), 128, 128),) for _ in range(9)], optimizer)
        loop.step = training(loop.state[1], torch.autocast(device, torch.bfloat16)(lambda x: (model(x) * x).mean()))
        schedule = torch.optim.lr_scheduler.ExponentialLR(loop.state[1], 0.9)
        loop.between = lambda _: schedule.step()
        return loop

    for optimizer, budget in ((torch.optim.AdamW, "70%"), (partial(torch.optim.AdamW, fused=True), "4GiB")):
        with _logged() as lines:
            assert_trains_as_eager(partial(make, optimizer), static=True, budget=budget, timeout=2)
        assert device == "cpu" or budget == "70%" or any("Captured" in line for line in lines), lines


def a_capture_that_cuda_refuses_leaves_the_process_usable(device):
    if device == "cuda":
        capture = Capture(require_device(device).place)
        with suppress(RuntimeError), capture.active():
            torch.rand(4, device=device).sum().item()
            raise AssertionError("a capture cannot read a value")
        assert_trains_as_eager(lambda: on(device, mlp(dropout=0.2), batches(5)), static=True)


def fused_runs_are_close_to_eager_at_any_length(device):
    def make():
        import transformers

        sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2, "num_attention_heads": 8}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4096, use_cache=False, **sizes))
        data = [(torch.randint(4096, (scale(device), length)),) for length in (384, 384, 200, 333)]
        loop = on(device, model, data, partial(torch.optim.SGD, lr=0.1))
        loop.step = training(loop.state[1], lambda ids: model(ids, labels=ids).loss)
        return loop

    expected, _ = run(make, lambda loop: loop.step)
    found, step = run(make, lambda loop: lowtide.optimize(loop.step, *loop.state, exact=False, timeout=2))
    assert step.plan.fused_operators
    torch.testing.assert_close([each for _, each in found[:4]], [each for _, each in expected[:4]], rtol=1e-4, atol=0)


def a_process_capped_at_the_budget_runs_from_the_first_call_with_no_retries(device):
    if device == "cuda":
        loop = wide(device)
        gc.collect(), torch.cuda.empty_cache()
        budget, others_bytes = 900 * MIB, torch.cuda.memory_reserved() - sum(x.nbytes for x in loop.batches[0])
        torch.cuda.set_per_process_memory_fraction((others_bytes + 1.03 * budget) / torch.cuda.mem_get_info()[1])
        try:
            step = lowtide.optimize(loop.step, *loop.state, budget=budget, timeout=2)
            step(*loop.batches[0]), step(*loop.batches[1])
            retries = torch.cuda.memory_stats()["num_alloc_retries"]
            step(*loop.batches[2])
            assert step.plan.recomputed_operators and torch.cuda.memory_stats()["num_alloc_retries"] == retries
            torch.empty(budget // 2, dtype=torch.uint8, device=device)  # between steps, the room is free for others
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


def an_odd_parameter_in_a_group_keeps_eagers_bits(device):
    def make():
        loop = on(device, mlp(), batches())
        model, _ = loop.state
        model[0].weight = nn.Parameter(model[0].weight.detach().repeat(1, 2)[:, ::2])
        return on(device, model, loop.batches)

    assert_trains_as_eager(make)


def convolutions_that_cudnn_tunes_are_measured_again_beside_a_stored_profile(device):
    def make():
        model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Conv2d(16, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        return on(device, model, [(torch.randn(64, 16, 64, 64), torch.randint(4, (64,)))])

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for loop in (make(), make()):
            with mock.patch("lowtide.planning.profiler.profile", wraps=profile) as measuring:
                lowtide.optimize(loop.step, *loop.state, timeout=1)(*loop.batches[0])
        assert measuring.called == (device == "cuda")


def triton_kernels_are_recomputed_and_tuned_with_eagers_bits(device):
    def make():
        from tests.device.triton_kernels import Squared, tuned

        loop = wide(device)
        model, optimizer = loop.state

        def loss_of(x, y):
            tuned[lambda given: (-(-given["count"] // given["block"]),)](
                x, x, out := torch.empty_like(x), x.numel(), 0.5
            )
            for at in range(0, 18, 3):
                out = Squared.apply(model[at : at + 3](out))
            return functional.cross_entropy(model[-1](out), y)

        loop.step = training(optimizer, loss_of)
        return loop

    if device == "cuda":
        found, step = run(make, lambda loop: lowtide.optimize(loop.step, *loop.state, budget="60%", timeout=2))
        assert_same(found, run(make, lambda loop: loop.step)[0])
        assert step.plan.recomputed_operators


def ligers_layers_give_their_own_bits(device):
    def make():
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, LigerRMSNorm, LigerSwiGLUMLP

        sizes = SimpleNamespace(hidden_size=256, intermediate_size=1024, hidden_act="silu")
        layers = [part for _ in range(4) for part in (LigerRMSNorm(256), LigerSwiGLUMLP(sizes))]
        loop = on(device, nn.Sequential(*layers, nn.Linear(256, 4, bias=False)), batches(3, 16384, 256))
        model, loss = loop.state[0], LigerFusedLinearCrossEntropyLoss()
        loop.step = training(loop.state[1], lambda x, y: loss(model[-1].weight, model[:-1](x), y))
        return loop

    if device == "cuda" and find_spec("liger_kernel"):
        assert assert_trains_as_eager(make, budget="min", timeout=2).solves <= 4


def a_profile_has_times_workspaces_and_both_bandwidths(device):
    x = torch.ones(1024, 2048, device=device)
    costs = profile(record(lambda x: (x.softmax(1), x[:, ::2].softmax(1)), (), (x,), {}), ProfileSettings(device))
    whole, strided = costs.operators
    assert (costs.basis, costs.device, costs.transfers.overlap) == ("measured", device, True)
    assert 0 <= strided.workspace_bytes - whole.workspace_bytes - x.nbytes // 2 <= MIB  # its hidden copy
    assert 1e7 < min(costs.transfers.spill_bytes_per_s, costs.transfers.fetch_bytes_per_s) < 1e13
    assert 1e-7 < whole.time_s < 1


def the_allocators_figures_follow_its_counters(device):
    figures = allocator_figures(lambda: [torch.empty(n * MIB, device=device) for n in (1, 2, 3)], device)
    assert figures.allocation_count == 3
    assert 24 * MIB <= figures.allocated_at_peak_bytes <= figures.peak_reserved_bytes
    assert device == "cpu" or figures.peak_reserved_bytes == torch.cuda.memory_reserved()
