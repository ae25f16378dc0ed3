"""What must hold on a GPU. It needs no pytest: `python -m tests.device.checks DEVICE [WORD ...]` prints a line a check.

A word picks the checks that have it in their name, and `2/6` picks every sixth.
The checks take the device's name, so that they can themselves be tried on the CPU.
"""

import gc
import logging
import os
import sys
import traceback
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.device.cuda_graph import Capture
from lowtide.device.find import require_device
from lowtide.measure.allocator import allocator_figures
from lowtide.measure.profile import ProfileSettings, profile
from lowtide.planning.recording import record
from tests.loops import Loop, assert_same, assert_trains_as_eager, batches, classifier, mlp, run, training

CHECKS = {}
MIB = 2**20


def check(function):
    CHECKS[function.__name__] = function
    return function


@contextmanager
def deterministic():
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def on(device, model, data, optimizer=torch.optim.AdamW):
    loop = classifier(model.to(device), optimizer, [tuple(part.to(device) for part in batch) for batch in data])
    loop.extra = lambda: [generator.get_state() for generator in require_device(device).generators()]
    return loop


def scale(device):
    """On a GPU, tensors must outweigh cuBLAS's workspace, and take long enough to copy for a missing fence to show."""
    return 1 if device == "cpu" else 64


def wide(device, optimizer=torch.optim.AdamW):
    return on(device, mlp(256, 6, dropout=0.1), batches(3, 1024 * scale(device), 256), optimizer)


@check
def the_planned_order_gives_eagers_bits(device):
    fused = partial(torch.optim.AdamW, fused=True)
    for optimizer in (torch.optim.AdamW, fused, partial(torch.optim.SGD, lr=0.1, momentum=0.9)):
        assert_trains_as_eager(partial(wide, device, optimizer))


@check
def recomputation_replays_dropout_and_updates_running_statistics_once(device):
    def make(memory_format):
        parts = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.1)) for _ in range(8)]
        model = nn.Sequential(*sum(parts, ()), nn.Flatten(), nn.Linear(16 * 32 * 32, 4)).to(memory_format=memory_format)
        rows = 8 * scale(device)
        return on(device, model, [(torch.randn(rows, 16, 32, 32), torch.randint(4, (rows,))) for _ in range(3)])

    for memory_format in (torch.contiguous_format, torch.channels_last):
        step = assert_trains_as_eager(partial(make, memory_format), budget="70%", timeout=6)
        assert step.plan.recomputed_operators


@check
def attention_with_dropout_is_recomputed_with_and_without_autocast(device):
    def make(autocast):
        layers = [nn.TransformerEncoderLayer(128, 2, 256, dropout=0.1, batch_first=True) for _ in range(4)]
        rows = 4 * scale(device)
        loop = on(device, nn.Sequential(*layers), [(torch.randn(rows, 128, 128),) for _ in range(3)])
        model, optimizer = loop.state
        low = torch.autocast(device, torch.float16 if device == "cuda" else torch.bfloat16, enabled=autocast)
        loop.step = training(optimizer, low(lambda x: (model(x) * x).mean()))
        return loop

    for autocast in (False, True):
        assert assert_trains_as_eager(partial(make, autocast), budget="60%", timeout=6).plan.recomputed_operators


@check
def spills_give_eagers_bits(device):
    def make():  # mostly weights and optimizer state, which cannot be recomputed
        width = 256 if device == "cpu" else 2048
        return on(device, mlp(width, 8, dropout=0.1), batches(3, 4 * width, width))

    # Beside the state and the input there is no room for one operator's operand and result, so state must move.
    loop = make()
    budget = 3 * sum(parameter.nbytes for parameter in loop.state[0].parameters()) + 2.75 * loop.batches[0][0].nbytes
    assert assert_trains_as_eager(make, budget=budget, spill=True, timeout=6).plan.spilled_bytes


@check
def many_lengths_share_a_schedule(device):
    rows = [count * scale(device) for count in (1000, 1000, 700, 333, 1024, 900)]
    make = lambda: on(device, mlp(256, 6, dropout=0.1), [batches(1, count, 256)[0] for count in rows])  # noqa: E731
    assert assert_trains_as_eager(make, budget="70%", timeout=2).solves <= 3


@check
def a_head_in_tiles_gives_eagers_bits_and_sums_over_tiles_are_close(device):
    def make():
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8192, bias=False)).to(device, torch.bfloat16)
        rows = [count * (1 if device == "cpu" else 16) for count in (512, 512, 488)]
        loop = on(device, model, [(torch.randn(n, 64).bfloat16(), torch.randint(8192, (n,))) for n in rows])
        loop.step = training(loop.state[1], lambda x, y: functional.cross_entropy(model(x).float(), y))
        return loop

    assert assert_trains_as_eager(make, budget="45%", timeout=2).plan.tiled_operators
    expected, _ = run(make, lambda loop: loop.step)
    found, step = run(make, lambda loop: lowtide.optimize(loop.step, *loop.state, budget="min", exact=False, timeout=2))
    assert not step.plan.exact
    torch.testing.assert_close([each for _, each in found[:3]], [each for _, each in expected[:3]], rtol=1e-2, atol=0)


@check
def the_peak_is_within_the_promise(device):
    for options in ({}, {"budget": "60%"}, {"budget": "min", "spill": True}):
        loop, meter = wide(device), require_device(device).peak_meter()
        step = lowtide.optimize(loop.step, *loop.state, timeout=2, **options)
        step(*loop.batches[0])
        meter.forget_peak()
        step(*loop.batches[1])
        # The allocator does not split off less than 1 MiB; the CPU's meter also sees Python's own objects.
        assert meter.peak_bytes <= 1.02 * step.plan.arena_peak_bytes + 16 * MIB, (options, meter.peak_bytes, step.plan)


@check
def clipping_gives_eagers_bits(device):
    def make():
        loop = wide(device)
        model, optimizer = loop.state

        def step(x, y):
            functional.cross_entropy(model(x), y).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
            return norm

        loop.step = step
        return loop

    assert_trains_as_eager(make)


@check
def host_inputs_checkpoints_and_items_work(device):
    def make():
        loop = on(device, mlp(dropout=0.2), [])
        model, optimizer = loop.state

        def loss_of(x, y):
            logits = checkpoint(model, x.to(device, non_blocking=True), use_reentrant=False)
            return functional.cross_entropy(logits, y.to(device)) * torch.tensor(0.5) + torch.rand(())

        step = training(optimizer, loss_of)
        return Loop(lambda x, y: step(x, y).item(), loop.state, batches(), extra=loop.extra)

    assert_trains_as_eager(make)


@check
def a_grad_scaler_steps_inside_the_step(device):
    def make(optimizer):
        loop = on(device, mlp(), batches(6), optimizer)
        (model, optimizer), scaler = loop.state, torch.amp.GradScaler(device, 2.0**19, growth_interval=2)

        def step(x, y):
            with torch.autocast(device, torch.float16):
                loss = functional.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            return scaler.get_scale()

        loop.step = step
        return loop

    for optimizer in (torch.optim.AdamW, partial(torch.optim.AdamW, fused=True)):
        assert_trains_as_eager(partial(make, optimizer))


@check
def a_step_reads_values_branches_and_keeps_tensors(device):
    def make():
        loop, kept = on(device, mlp(256, 6, dropout=0.1), batches(6, 1024, 256)), []
        (model, optimizer), generators = loop.state, loop.extra
        loop.batches[3][1].fill_(-100)

        def step(x, y):
            hidden = model[:-1](x)
            loss = functional.cross_entropy(model[-1](hidden), y)
            kept.append((hidden[y > 2].sum(0).detach(), f"{loss:.4f}", loss.detach().cpu().numpy().tolist()))
            if loss.isnan():
                return None
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return float(loss.detach())

        return Loop(step, loop.state, loop.batches, extra=lambda: (kept, generators()))

    for budget in (None, "min"):
        assert_trains_as_eager(make, budget=budget, timeout=0.3)


@check
def a_static_step_gives_eagers_bits(device):
    assert assert_trains_as_eager(lambda: on(device, mlp(dropout=0.2), batches(5)), static=True).solves == 1


@contextmanager
def logged():
    lines, log, handler = [], logging.getLogger("lowtide"), logging.Handler()
    handler.emit, level = lambda record: lines.append(record.getMessage()), log.level
    log.addHandler(handler), log.setLevel(logging.INFO)
    try:
        yield lines
    finally:
        log.removeHandler(handler), log.setLevel(level)


@check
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
        with logged() as lines:
            assert_trains_as_eager(partial(make, optimizer), static=True, budget=budget, timeout=2)
        assert device == "cpu" or budget == "70%" or any("Captured" in line for line in lines), lines


@check
def a_capture_that_cuda_refuses_leaves_the_process_usable(device):
    if device == "cuda":
        capture = Capture(require_device(device).place)
        with suppress(RuntimeError), capture.active():
            torch.rand(4, device=device).sum().item()
            raise AssertionError("a capture cannot read a value")
        assert_trains_as_eager(lambda: on(device, mlp(dropout=0.2), batches(5)), static=True)


@check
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


@check
def a_process_capped_at_the_budget_runs_from_the_first_call_with_no_retries(device):
    if device == "cuda":
        loop = wide(device)
        gc.collect(), torch.cuda.empty_cache()
        budget, others_bytes = 900 * MIB, torch.cuda.memory_reserved() - sum(x.nbytes for x in loop.batches[0])
        torch.cuda.set_per_process_memory_fraction((others_bytes + 1.03 * budget) / torch.cuda.mem_get_info()[1])
        try:
            step = lowtide.optimize(loop.step, *loop.state, budget=budget, timeout=2)
            step(*loop.batches[0]), step(*loop.batches[1])
            arena, retries = require_device(device).arena(), torch.cuda.memory_stats()["num_alloc_retries"]
            missed_bytes = arena.missed_bytes
            step(*loop.batches[2])
            assert step.plan.recomputed_operators and arena.missed_bytes - missed_bytes < MIB
            assert torch.cuda.memory_stats()["num_alloc_retries"] == retries
            torch.empty(budget // 2, dtype=torch.uint8, device=device)  # between steps, the arena is free for others
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


@check
def an_odd_parameter_in_a_group_keeps_eagers_bits(device):
    def make():
        loop = on(device, mlp(), batches())
        model, _ = loop.state
        model[0].weight = nn.Parameter(model[0].weight.detach().repeat(1, 2)[:, ::2])
        return on(device, model, loop.batches)

    assert_trains_as_eager(make)


@check
def convolutions_that_cudnn_tunes_are_measured_again_beside_a_stored_profile(device):
    def make():
        model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Conv2d(16, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        return on(device, model, [(torch.randn(64, 16, 64, 64), torch.randint(4, (64,)))])

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for loop in (make(), make()):
            with mock.patch("lowtide.planning.profiler.profile", wraps=profile) as measuring:
                lowtide.optimize(loop.step, *loop.state, timeout=1)(*loop.batches[0])
        assert measuring.called == (device == "cuda")


@check
def a_switch_inside_the_step_is_honoured(device):
    def make():
        loop = on(device, mlp(256), batches(3, 512, 256))
        model, optimizer = loop.state

        def loss_of(x, y):
            torch.set_float32_matmul_precision("medium")
            hidden = model[:6](x)
            torch.set_float32_matmul_precision("highest")
            return functional.cross_entropy(model[6:](hidden), y)

        loop.step = training(optimizer, loss_of)
        return loop

    assert_trains_as_eager(make, budget="min")


@check
def a_recurrent_layer_works_with_and_without_cudnn(device):
    def make():
        loop = on(device, nn.LSTM(32, 4, 2), batches(rows=8))
        loop.step = training(loop.state[1], lambda x, y: functional.cross_entropy(loop.state[0](x)[0], y))
        return loop

    for enabled in (True, False):
        with torch.backends.cudnn.flags(enabled=enabled):
            assert_trains_as_eager(make)


@check
def work_on_another_stream_gives_eagers_bits(device):
    def make():
        loop, side = on(device, mlp(), batches()), torch.cuda.Stream()
        model, optimizer = loop.state

        def loss_of(x, y):
            doubled = x * 2
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                noisy = doubled + x.flip(0)
            torch.cuda.current_stream().wait_stream(side)
            return functional.cross_entropy(model(noisy), y)

        loop.step = training(optimizer, loss_of)
        return loop

    if device == "cuda":
        assert_trains_as_eager(make)


@check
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


@check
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


@check
def a_language_model_gives_eagers_bits(device):
    def make():
        import transformers

        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, use_cache=False, **sizes))
        masks = [(torch.arange(256) < length).expand(8, -1).long() for length in (256, 200, 256, 100)]
        loop = on(device, model.bfloat16(), [(torch.randint(512, (8, 256)), mask) for mask in masks])
        loop.step = training(loop.state[1], lambda ids, mask: model(ids, mask, labels=ids).loss)
        return loop

    assert_trains_as_eager(make, budget="min")


@check
def a_profile_has_times_workspaces_and_both_bandwidths(device):
    x = torch.ones(1024, 2048, device=device)
    costs = profile(record(lambda x: (x.softmax(1), x[:, ::2].softmax(1)), (), (x,), {}), ProfileSettings(device))
    whole, strided = costs.operators
    assert (costs.basis, costs.device, costs.transfers.overlap) == ("measured", device, device == "cuda")
    assert 0 <= strided.workspace_bytes - whole.workspace_bytes - x.nbytes // 2 <= MIB  # its hidden copy
    assert 1e7 < min(costs.transfers.spill_bytes_per_s, costs.transfers.fetch_bytes_per_s) < 1e13
    assert 1e-7 < whole.time_s < 1


@check
def the_allocators_figures_follow_its_counters(device):
    figures = allocator_figures(lambda: [torch.empty(n * MIB, device=device) for n in (1, 2, 3)], device)
    assert figures.allocation_count == 3
    assert 24 * MIB <= figures.allocated_at_peak_bytes <= figures.peak_reserved_bytes
    assert device == "cpu" or figures.peak_reserved_bytes == torch.cuda.memory_reserved()


@check
def one_rank_runs_its_collectives_on_the_devices_backend(device):
    def make():
        model = nn.Sequential(nn.BatchNorm1d(32), mlp()).to(device)
        ids = [torch.cuda.current_device()] if device == "cuda" else None
        return on(device, nn.parallel.DistributedDataParallel(model, ids, bucket_cap_mb=0.01), batches())

    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    backend = distributed.get_default_backend_for_device(device)
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    try:
        found, _ = run(make, lambda loop: lowtide.optimize(loop.step, *loop.state, timeout=1))
        assert_same(found, run(make, lambda loop: loop.step)[0])
    finally:
        distributed.destroy_process_group()


def main(device, *words):
    failures = 0
    for at, (name, function) in enumerate(CHECKS.items()):
        shares = {f"{at % count}/{count}" for count in range(1, 17)}
        if words and not any(word in name or word in shares for word in words):
            continue
        try:
            with deterministic():
                function(device)
            print(f"PASS {name}", flush=True)
        except Exception:  # noqa: BLE001  (each check reports for itself)
            failures += 1
            print(f"FAIL {name}\n{traceback.format_exc()}", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
