"""What a step may do on a GPU. Each public function is a check, which takes the device's name."""

import os
from functools import partial

import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import lowtide
from tests.device.loops import on, scale, wide
from tests.loops import Loop, assert_same, assert_trains_as_eager, batches, mlp, run, training


def the_planned_order_gives_eagers_bits(device):
    fused = partial(torch.optim.AdamW, fused=True)
    for optimizer in (torch.optim.AdamW, fused, partial(torch.optim.SGD, lr=0.1, momentum=0.9)):
        assert_trains_as_eager(partial(wide, device, optimizer))


def recomputation_replays_dropout_and_updates_running_statistics_once(device):
    def make(memory_format):
        parts = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.1)) for _ in range(8)]
        model = nn.Sequential(*sum(parts, ()), nn.Flatten(), nn.Linear(16 * 32 * 32, 4)).to(memory_format=memory_format)
        rows = 8 * scale(device)
        return on(device, model, [(torch.randn(rows, 16, 32, 32), torch.randint(4, (rows,))) for _ in range(3)])

    for memory_format in (torch.contiguous_format, torch.channels_last):
        step = assert_trains_as_eager(partial(make, memory_format), budget="70%", timeout=6)
        assert step.plan.recomputed_operators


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


def spills_give_eagers_bits(device):
    def make():  # mostly weights and optimizer state, which cannot be recomputed
        width = 256 if device == "cpu" else 2048
        return on(device, mlp(width, 8, dropout=0.1), batches(3, 4 * width, width))

    # Beside the state and the input there is no room for one operator's operand and result, so state must move.
    loop = make()
    budget = 3 * sum(parameter.nbytes for parameter in loop.state[0].parameters()) + 2.75 * loop.batches[0][0].nbytes
    assert assert_trains_as_eager(make, budget=budget, spill=True, timeout=6).plan.spilled_bytes


def state_at_home_gives_eagers_bits_with_clipping_and_accumulation(device):
    width = 256 if device == "cpu" else 4096

    def make(offloads, optimizer):
        loop, calls = on(device, mlp(width, 8, dropout=0.1), batches(4, 32, width), optimizer), []
        model, optimizer = loop.state

        def step(x, y):
            functional.cross_entropy(model(x), y).backward()
            calls.append(1)
            if len(calls) % 2 == 0:
                norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                optimizer.step()
                optimizer.zero_grad()
                return norm
            return None

        if offloads:
            lowtide.offload(model, device)
        loop.step = step
        return loop

    for offloads, optimizer in ((False, torch.optim.AdamW), (True, partial(torch.optim.AdamW, fused=True))):
        options = {"budget": 8 * 4 * width**2, "spill": True, "timeout": 3}
        expected, _ = run(partial(make, False, optimizer), lambda loop: loop.step)
        found, step = run(
            partial(make, offloads, optimizer), lambda loop, o=options: lowtide.optimize(loop.step, *loop.state, **o)
        )
        assert_same(found, expected)
        assert step.plan.home_bytes


def many_lengths_share_a_schedule(device):
    rows = [count * scale(device) for count in (1000, 1000, 700, 333, 1024, 900)]
    make = lambda: on(device, mlp(256, 6, dropout=0.1), [batches(1, count, 256)[0] for count in rows])  # noqa: E731
    assert assert_trains_as_eager(make, budget="70%", timeout=2).solves <= 3


def a_head_in_tiles_gives_eagers_bits_and_sums_over_tiles_are_close(device):
    def make():
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8192, bias=False)).to(device, torch.bfloat16)
        rows = [count * (1 if device == "cpu" else 16) for count in (512, 512, 488)]
        loop = on(device, model, [(torch.randn(n, 64).bfloat16(), torch.randint(8192, (n,))) for n in rows])
        loop.step = training(loop.state[1], lambda x, y: functional.cross_entropy(model(x).float(), y))
        return loop

    assert assert_trains_as_eager(make, budget="45%", timeout=2).plan.tiled_operators
    assert_trains_as_eager(make, budget="min", timeout=2)  # by columns too, if the libraries keep the bits
    expected, _ = run(make, lambda loop: loop.step)
    found, step = run(make, lambda loop: lowtide.optimize(loop.step, *loop.state, budget="min", exact=False, timeout=2))
    assert not step.plan.exact
    torch.testing.assert_close([each for _, each in found[:3]], [each for _, each in expected[:3]], rtol=1e-2, atol=0)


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


def a_recurrent_layer_works_with_and_without_cudnn(device):
    def make():
        loop = on(device, nn.LSTM(32, 4, 2), batches(rows=8))
        loop.step = training(loop.state[1], lambda x, y: functional.cross_entropy(loop.state[0](x)[0], y))
        return loop

    for enabled in (True, False):
        with torch.backends.cudnn.flags(enabled=enabled):
            assert_trains_as_eager(make)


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
