"""The plan is really executed: at its addresses, within its promise, and for real models."""

import copy
import os
import re
import subprocess
import sys
import textwrap
import time
import traceback

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import lowtide
from lowtide.device.arena import arena
from tests.loops import Loop, assert_trains_as_eager, batches, classifier, mlp, training

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "gpt2": (transformers.AutoModelForCausalLM, {"bos_token_id": 0, "eos_token_id": 0}),
    "llama": (transformers.AutoModelForCausalLM, {"intermediate_size": 64}),
    "mistral": (transformers.AutoModelForCausalLM, {"intermediate_size": 64, "num_key_value_heads": 1}),
    "mixtral": (transformers.AutoModelForCausalLM, {"intermediate_size": 64, "num_key_value_heads": 1}),
    "opt": (transformers.AutoModelForCausalLM, {"ffn_dim": 64, "word_embed_proj_dim": 32}),
    "bert": (transformers.AutoModelForMaskedLM, {"intermediate_size": 64}),
    "t5": (transformers.AutoModelForSeq2SeqLM, {"d_ff": 64, "d_kv": 16, "decoder_start_token_id": 0}),
    "bart": (transformers.AutoModelForSeq2SeqLM, {"decoder_layers": 1, "decoder_attention_heads": 2}),
}


@pytest.mark.parametrize("name", MODELS)
def test_hugging_face_models_train_unedited(name):
    def make():
        kind, sizes = MODELS[name]
        model = kind.from_config(transformers.AutoConfig.for_model(name, **SIZES, **sizes)).train()
        optimizer, data = torch.optim.AdamW(model.parameters()), []
        for length in (96, 10, 96):  # the library drops a mask that masks nothing, and attention's bits then differ
            ids, mask = torch.randint(3, 64, (2, 96)), torch.ones(2, 96, dtype=torch.long)
            mask[::2, length:] = 0
            data.append((transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask, "labels": ids}),))
        return Loop(training(optimizer, lambda batch: model(**batch).loss), (model, optimizer), data)

    assert_trains_as_eager(make, budget="min", timeout=0.3)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_module_alone_is_planned_for_inference(mode):
    config = transformers.AutoConfig.for_model("llama", **SIZES, intermediate_size=64)
    language, encoder = transformers.AutoModelForCausalLM.from_config(config).eval(), nn.TransformerEncoderLayer(32, 2)
    ids, x = torch.randint(0, 64, (2, 8)), torch.randn(2, 8, 32)
    with torch.no_grad():
        expected = language(ids), encoder.eval()(x)
    with mode():
        found = lowtide.optimize(language)(ids), lowtide.optimize(encoder)(x)
    assert torch.equal(found[0].logits, expected[0].logits)
    assert torch.equal(found[0].past_key_values.layers[1].keys, expected[0].past_key_values.layers[1].keys)
    assert torch.equal(found[1], expected[1])


MOVES = [
    lambda h, _: h.tanh(),
    lambda h, old: h * old,
    lambda h, old: (h + old).relu_(),
    lambda h, _: functional.dropout(h, 0.3),
    lambda h, _: functional.layer_norm(h.t(), h.shape[:1]).t(),
    lambda h, old: torch.cat([h[:, :16], old[:, 16:]], 1),
    lambda h, _: h.log_softmax(1),
    lambda h, old: h + torch.rand_like(old),
    lambda h, _: (own := h.clone(), own[::2].mul_(2))[0],
]


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 9)), min_size=2, max_size=8), st.booleans())
def test_random_networks_train_as_eager(moves, spill):
    def make():
        layers = nn.ModuleList(nn.Linear(32, 32) for _ in moves)
        optimizer = torch.optim.SGD(layers.parameters(), 0.01, momentum=0.5)

        def loss_of(x, _):
            seen = [x]
            for layer, (move, earlier) in zip(layers, moves, strict=True):
                seen.append(move(layer(seen[-1]), seen[earlier % len(seen)]))
            return seen[-1].sin().mean()

        return Loop(training(optimizer, loss_of), (layers, optimizer), batches(2))

    assert_trains_as_eager(make, budget="min", spill=spill, timeout=0.3)


def convolutional():
    blocks = [part for _ in range(4) for part in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return classifier(model, torch.optim.AdamW, [(torch.randn(8, 8, 32, 32), torch.arange(8))])


def test_every_allocation_gets_its_planned_address():
    loop = convolutional()
    step = lowtide.optimize(loop.step, *loop.state, budget="70%")
    step(*loop.batches[0])
    missed_bytes, start = arena().missed_bytes, arena().reserve(1)
    with arena().tracing() as events:
        step(*loop.batches[0])
    large = [address for address, size_bytes in events if size_bytes > 8192]
    assert len(large) > 20
    assert all(start <= address < start + step.plan.arena_peak_bytes for address in large)
    assert arena().missed_bytes == missed_bytes


def test_the_plan_reads_as_a_table_by_module():
    loop = convolutional()
    step = lowtide.optimize(loop.step, *loop.state, budget="70%")
    assert step.plan is None
    step(*loop.batches[0])
    assert step.plan.arena_peak_bytes <= 0.7 * step.plan.eager_peak_bytes
    for words in (" budget, ", "Added time", "At the peak", "activations", "Recomputed", "costs measured"):
        assert words in str(step.plan)


def test_a_share_does_not_refuse_a_short_last_batch():
    step = assert_trains_as_eager(lambda: classifier(data=batches(1, rows=2048) + batches(1, rows=1)), budget="70%")
    assert step.plan.recomputed_operators == 0


def test_a_stored_plan_is_reused_and_a_damaged_one_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr("lowtide.formats.files.cache_folder", lambda _: tmp_path)
    first = assert_trains_as_eager(classifier, budget="80%", timeout=60)
    with monkeypatch.context() as patch:
        patch.delattr("lowtide.planning.profiler.profile")
        patch.delattr("lowtide.planning.plan.make_plan")
        assert assert_trains_as_eager(classifier, budget="80%", timeout=60).plan == first.plan
    for path in tmp_path.iterdir():
        path.write_text(path.read_text()[:200])
    assert_trains_as_eager(classifier, budget="80%")


def test_a_planned_step_inside_another_is_planned_with_it():
    def make():
        loop = classifier(mlp(depth=1))
        inner = lowtide.optimize(loop.step, *loop.state)
        return Loop(lambda x, y: inner(x * 2, y), loop.state, loop.batches)

    assert_trains_as_eager(make)


def test_a_copy_of_a_planned_step_runs_the_copy_of_its_model():
    model, x = nn.Linear(4, 4), torch.ones(4)
    step = lowtide.optimize(model)
    step(x)
    twin, twins_step = copy.deepcopy((model, step))
    nn.init.zeros_(twin.weight)
    assert torch.equal(twins_step(x), twin.bias)


def in_fresh_process(source, **environment):
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"} | environment
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done


def test_the_system_sees_the_promise_from_the_first_call_and_no_growth():
    done = in_fresh_process("""
        import torch, lowtide
        from lowtide.device.resident import PeakMeter, resident_bytes
        from tests.loops import batches, classifier, mlp

        def planned(width, rows):
            loop = classifier(mlp(width, depth=6), torch.optim.Adam, batches(1, rows, width))
            return lowtide.optimize(loop.step, *loop.state, budget="min", spill=True, timeout=2), loop.batches[0]

        small, batch = planned(32, 64)
        sizes = [(small(*batch), resident_bytes())[1] for _ in range(200)]
        meter = PeakMeter()
        step, batch = planned(1024, 4096)
        for _ in range(2):
            step(*batch)
        print(meter.peak_bytes, step.plan.arena_peak_bytes, step.plan.eager_peak_bytes, sizes[-1] - sizes[50])
    """)
    measured, promised, eager, growth = map(int, done.stdout.split())
    assert promised < 0.5 * eager
    assert abs(measured - promised) < 24 * 2**20
    assert growth < 2**20


def test_without_a_compiler_it_warns_once_and_still_trains_as_eager():
    done = in_fresh_process(
        """
        import pathlib, tempfile
        from lowtide.device import compiler
        from tests.loops import assert_trains_as_eager, classifier
        with tempfile.TemporaryDirectory() as empty:
            compiler.cache_folder = lambda _: pathlib.Path(empty)
            print(assert_trains_as_eager(classifier, budget="min", spill=True).plan)
        """,
        CXX="no-such-compiler",
    )
    assert done.stderr.count("lowtide has no arena") == 1
    assert done.stderr.count("lowtide follows steps in Python") == 1
    assert "live bytes only" in done.stdout


@pytest.mark.usefixtures("either_tracker")
def test_a_kernels_error_names_its_operator_its_module_and_the_users_line():
    class Picker(nn.Module):
        def forward(self, x, index):
            return x.sin().index_select(0, index)

    model = nn.ModuleDict({"picker": Picker()})
    step = lowtide.optimize(lambda x, index: model.picker(x, index).cos(), model)
    step(torch.ones(3), torch.tensor([1]))
    with pytest.raises(IndexError) as caught:
        step(torch.ones(3), torch.tensor([7]))
    expected = r"aten.index_select.default in picker, .*test_program.py:\d+ \(`return x.sin\(\).index_select"
    assert re.search(expected, "".join(traceback.format_exception(caught.value)))


def test_kernels_run_while_the_python_is_still_running():
    def long_step(x, index):
        x = x.index_select(0, index)
        for _ in range(200):
            x = x.sin()
        ended.append(True)
        return x

    step, ended = lowtide.optimize(long_step), []
    step(torch.ones(4), torch.tensor([0]))
    with pytest.raises(IndexError):
        step(torch.ones(4), torch.tensor([9]))
    assert len(ended) == 1


def test_a_plan_can_be_listed():
    step = lowtide.optimize(lambda x: x.sin().cos().sum())
    step(torch.ones(1024))
    assert [line.split()[2] for line in step.listing().splitlines()] == [
        f"aten.{n}.default" for n in ("sin", "cos", "sum")
    ]
    assert "4.0 KiB at 0" in step.listing()


def test_printing_a_step_says_where_its_time_has_gone():
    step = lowtide.optimize(lambda x: time.sleep(0.05) or x.sin(), budget="1MiB")
    assert "no call yet" in str(step)
    started_s = time.perf_counter()
    for _ in range(3):
        step(torch.ones(1024))
    elapsed_s, text = time.perf_counter() - started_s, str(step)
    total_s, following_s, *others_s = map(float, re.findall(r"([\d.]+) s\b", text))
    assert "3 calls, 1 search" in text and "8.0 KiB of a 1.0 MiB budget" in text
    assert (
        following_s >= 0.15
        and total_s == pytest.approx(following_s + sum(others_s), abs=0.03)
        and total_s <= elapsed_s + 0.01
    )
