"""Fused runs against eager."""

import json
import math
import random
import time
from functools import partial

import pytest
import torch
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import lowtide
from lowtide.analysis.compare.methods import rehearse
from lowtide.analysis.compare.records import Method
from lowtide.cli.main import main
from lowtide.device.arena import arena
from lowtide.fusion import kernel
from lowtide.fusion.edges import SAME, edge_between
from lowtide.fusion.parts import viewed
from lowtide.ir.tensors import layout_of
from lowtide.zoo.spec import Case
from tests.device.test_arena import allocate
from tests.loops import Loop, batches, classifier, mlp, run, training

SGD = partial(torch.optim.SGD, lr=0.05)
AMPLE = {"timeout": 0.6}
"""For a test that needs the search to find something, even if the process stalls."""


def assert_close_to_eager(make, tolerance=2e-5, **options):
    expected, _ = run(make, lambda loop: loop.step)
    found, step = run(make, lambda loop: lowtide.optimize(loop.step, *loop.state, **options))
    for (path, ours), (_, theirs) in zip(found, expected, strict=True):
        if torch.is_tensor(theirs):
            torch.testing.assert_close(
                ours, theirs, rtol=tolerance, atol=tolerance, msg=lambda text, at=path: at + text
            )
    return step


def llama(lengths=(24, 24), layers=2, dtype=torch.float32, classes=96):
    sizes = {"hidden_size": 32, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=classes, num_hidden_layers=layers, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).to(dtype)
    optimizer, data = SGD(model.parameters()), [(torch.randint(classes, (3, length)),) for length in lengths]
    return Loop(training(optimizer, lambda ids: model(ids, labels=ids).loss), (model, optimizer), data)


def convolutions(memory_format=torch.contiguous_format, sizes=(8, 8, 6), **norm):
    blocks = [(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4, **norm), nn.ReLU(inplace=True)) for _ in range(5)]
    model = nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(memory_format=memory_format)
    return classifier(model, SGD, [(torch.randn(16, 4, size, size), torch.randint(4, (16,))) for size in sizes])


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("static", [False, True])
def test_a_language_model_trains_as_eager_does_at_any_length(forced, uncompiled, budget, static):
    step = assert_close_to_eager(partial(llama, (24, 24, 17, 2, 32)), budget=budget, static=static, **forced)
    assert step.plan.fused_operators > 80 and not step.plan.exact and "Fused" in str(step.plan)


def test_a_tiles_loss_is_fused(forced, uncompiled):
    step = assert_close_to_eager(partial(llama, (64, 64, 50), 1, classes=8192), budget="40%", **forced | AMPLE)
    assert step.plan.tiled_operators and any("nll_loss" in kernel.FORMS[each.form].source for each in kernel.COMPILED)


def test_a_small_table_is_kept_for_backward_and_not_redone_for_each_element(forced, uncompiled):
    run(llama, lambda loop: lowtide.optimize(loop.step, *loop.state, **forced))
    sources = [kernel.FORMS[each.form].source for each in kernel.COMPILED]
    rotations = [source for source in sources if "padded(" in source]
    assert rotations and not any("aten.sin" in source for source in rotations)


def test_equal_layers_share_their_code_and_a_new_length_needs_none(forced, uncompiled):
    counts = []
    for lengths, layers in (((24,), 3), ((24, 19, 41), 6)):
        run(partial(llama, lengths, layers), lambda loop: lowtide.optimize(loop.step, *loop.state, **forced))
        counts.append(len(kernel.COMPILED))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("norm", [{}, {"affine": False}, {"track_running_stats": False}, {"momentum": None}])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_recomputed_batch_norm_updates_its_statistics_once(forced, uncompiled, norm, memory_format):
    step = assert_close_to_eager(partial(convolutions, memory_format, **norm), budget="min", **forced | AMPLE)
    assert step.plan.fused_operators and step.plan.recomputed_operators


def test_a_fused_step_leaves_nothing_in_the_arena(forced, uncompiled):
    kernel._as_tensor.cache_clear()
    run(convolutions, lambda loop: lowtide.optimize(loop.step, *loop.state, budget="min", **forced))
    start = arena().reserve(2**26)
    assert kernel._as_tensor.cache_info().currsize and allocate([(2**26, 0)], 2**26)[0].data_ptr() == start


def test_a_comparison_loads_the_compiler_before_it_measures(uncompiled):
    rehearse(Method("lowtide", "lowtide", {"budget": None, "exact": False}), Case())
    assert kernel.COMPILED


def test_random_draws_stay_eagers(forced, uncompiled):
    step = assert_close_to_eager(lambda: classifier(mlp(dropout=0.5), SGD), budget="min", **forced)
    assert step.plan.fused_operators


def test_numbers_may_change_from_call_to_call(forced, uncompiled):
    def make():
        loop, numbers = classifier(optimizer=SGD, data=batches(5)), iter((1.5, 2.5, 0.75, 2.5, 3.5))
        model, optimizer = loop.state

        def loss_of(x, y):
            number = next(numbers)
            return functional.cross_entropy((model(x).sigmoid() * number + 1).pow(number).clamp(max=number + 1), y)

        loop.step = training(optimizer, loss_of)
        return loop

    assert assert_close_to_eager(make, **forced).solves <= 2


def test_a_label_out_of_range_raises_as_in_eager_and_changes_no_weight(forced, uncompiled):
    loop = classifier()
    step, (x, y) = lowtide.optimize(loop.step, *loop.state, **forced), loop.batches[0]
    step(x, y)
    before = [each.clone() for each in loop.state[0].parameters()]
    with pytest.raises(IndexError, match="out of bounds"):
        step(x, y + 100)
    assert all(map(torch.equal, before, loop.state[0].parameters()))


def test_a_run_that_fails_to_compile_stays_unfused_although_an_earlier_process_compiled_it(uncompiled, monkeypatch):
    def fail(*_):
        tries.append(1)
        raise OSError("no compiler")

    tries = []
    monkeypatch.setattr("lowtide.rewrite.fusion._WORTH_COMPILING_S", -math.inf)
    assert_close_to_eager(llama, exact=False, timeout=0.05)
    kernel.COMPILED.clear()
    kernel._function_for.cache_clear()
    monkeypatch.setattr(kernel, "compile_symbolic", fail)
    step = assert_close_to_eager(llama, 0, exact=False, timeout=0.05)
    assert tries and not step.plan.fused_operators and step.plan.exact


def test_a_run_that_is_slower_stays_unfused(uncompiled, monkeypatch):
    def slowly(*args, real=kernel.evaluate):
        time.sleep(0.05)
        return real(*args)

    monkeypatch.setattr("lowtide.rewrite.fusion._WORTH_COMPILING_S", -math.inf)
    monkeypatch.setattr(kernel, "evaluate", slowly)
    step = assert_close_to_eager(partial(classifier, optimizer=SGD), 0, exact=False, timeout=0.05)
    assert kernel.COMPILED and not step.plan.fused_operators


LINKS = [
    lambda h, x: h.tanh() * 2 - 1,
    lambda h, x: h * h.sigmoid(),
    lambda h, x: h + x[..., :1],
    lambda h, x: h.softmax(-1) + h,
    lambda h, x: h - h.mean(-1, keepdim=True),
    lambda h, x: h * (h.square().mean(-1, keepdim=True) + 1).rsqrt(),
    lambda h, x: functional.layer_norm(h, h.shape[-1:]),
    lambda h, x: torch.cat((-h[..., 3:], h[..., :3]), -1) * h,
    lambda h, x: h.transpose(0, 1).sin().transpose(0, 1),
    lambda h, x: h.unflatten(-1, (2, -1)).log_softmax(-1).flatten(-2),
    lambda h, x: (h + 1).mul_(0.5).relu_(),
    lambda h, x: h.double().cos().float(),
    lambda h, x: torch.where(x[..., :1] > 0, h, 1 - h),
    lambda h, x: h.clone().masked_fill_(h > 1, 0.25),
    lambda h, x: functional.dropout(h, 0.25),
    lambda h, x: h.cumsum(1) / 8,
    lambda h, x: (lambda copy: (copy[:, :1].zero_(), copy)[1])(h * 2),
    lambda h, x: h + h.detach().abs().max().item(),
]


@settings(max_examples=30, phases=[Phase.generate])
@given(st.lists(st.sampled_from(LINKS), min_size=2, max_size=6), st.sampled_from([None, "min"]), st.integers(0, 99))
def test_a_random_chain_is_close_to_eager_at_random_sizes(forced, uncompiled, links, budget, seed):
    def make():
        model, draw = nn.ModuleList([nn.Linear(4, 12), nn.Linear(12, 2)]), random.Random(seed)
        optimizer = SGD(model.parameters())

        def loss_of(x):
            hidden = model[0](x)
            for link in links:
                hidden = link(hidden, x)
            return model[1](hidden).sigmoid().mean()

        shapes = [(4, 16), *((draw.randint(1, 4), draw.randint(1, 18)) for _ in range(3))]
        return Loop(training(optimizer, loss_of), (model, optimizer), [(torch.randn(*each, 4),) for each in shapes])

    assert_close_to_eager(make, 2e-4, budget=budget, **forced)


VIEWS = [
    lambda t: t.transpose(0, -1),
    lambda t: t[..., 1:] if t.shape[-1] > 2 else t,
    lambda t: t[:-1] if len(t) > 2 else t,
    lambda t: t.unsqueeze(1),
    lambda t: t.unsqueeze(0).expand(3, *t.shape),
    lambda t: t.view(-1, 2) if t.is_contiguous() and t.numel() % 2 == 0 else t,
    lambda t: t.flatten() if t.is_contiguous() else t,
    lambda t: t[..., ::2],
    lambda t: t[0] if t.dim() > 1 else t,
]


@settings(max_examples=300)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.lists(st.sampled_from(VIEWS), max_size=3))
def test_an_edge_leads_to_the_same_elements_as_the_views_that_it_stands_for(shape, steps):
    wanted = made = torch.arange(float(torch.Size(shape).numel())).view(shape)
    for step in steps:
        wanted = step(wanted)
    edge = edge_between(layout_of(made), layout_of(wanted))
    assert edge or steps
    if edge:
        assert torch.equal(made if edge is SAME else viewed(made, edge, [wanted.shape[d] for d in edge.told]), wanted)


def test_inductor_compiles_a_norm_a_rotation_and_a_gate_once_for_all_lengths(forced):
    def make(lengths):
        model = nn.ModuleList([nn.Linear(8, 16), nn.Linear(16, 2)]).bfloat16()

        def step(x):
            hidden = model[0](x).float()
            hidden = hidden * (hidden.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
            hidden = hidden * 0.5 + torch.cat((-hidden[..., 8:], hidden[..., :8]), -1)
            return model[1]((functional.silu(hidden) * hidden).bfloat16())

        return Loop(torch.no_grad()(step), (model,), [(torch.randn(3, n, 8).bfloat16(),) for n in lengths])

    counts = []
    for lengths in ((24,), (5, 50)):
        assert assert_close_to_eager(partial(make, lengths), 2e-2, **forced).plan.fused_operators > 10
        counts.append(sum(map(len, kernel.COMPILED.values())))
    assert counts[0] == counts[1] > 0


def test_inductor_compiles_a_batch_norm_and_a_loss(forced):
    def make():
        return classifier(nn.Sequential(nn.Linear(32, 4), nn.BatchNorm1d(4), nn.ReLU()), SGD)

    assert assert_close_to_eager(make, **forced).plan.fused_operators > 4


def test_a_fused_plan_is_checked_against_the_graph_that_was_stored(tmp_path, capsys):
    graph, plan = str(tmp_path / "graph.json"), str(tmp_path / "plan.json")
    model = ["llama", "--option", "num_hidden_layers=1", "--batch-size", "2", "--seq-len", "256"]
    options = ["--costs", "estimate", "--timeout", "0.5", "--inexact", "--json"]
    assert main(["plan", *model, *options, "--save-graph", graph, "-o", plan]) == 0
    assert json.loads(capsys.readouterr().out)["fused_operators"] > 20
    assert main(["check", graph, plan]) == 0
