"""The worker's own work, in this process."""

from pathlib import Path

import pytest
import torch
from torch._functorch import config

from lowtide.analysis.compare import CompareSettings, choose_methods, meters, worker
from lowtide.analysis.compare.records import Job
from lowtide.device.cuda import Cuda
from lowtide.zoo.spec import Case, ModelSpec
from tests.analysis.compare import models


@pytest.fixture
def answer(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "rehearse", lambda *_: None)
    monkeypatch.setattr(meters, "_keep_freed_blocks_below", lambda _: None)
    monkeypatch.setattr(meters.gc, "collect", lambda *_: 0)  # slow beside all that the other tests have imported

    def run(model, kind, case=None, **options):
        spec, (method,) = ModelSpec(model, factory=f"{models.__name__}:{model}"), choose_methods(kind, **options)
        with config.patch(activation_memory_budget=1.0):
            return worker.answer(
                Job(spec, case or Case(), method, CompareSettings(2), str(tmp_path), kind == "eager", None)
            )

    return run


@pytest.mark.parametrize(
    "case", [Case(optimizer="momentum"), Case(optimizer="adamw", autocast="bfloat16")], ids=["momentum", "autocast"]
)
def test_checkpointing_trains_to_eagers_bits(answer, case):
    answer("small", "eager", case)
    found = answer("small", "checkpoint", case)
    assert (found["equal"], found["compile_s"], found["note"]) == (True, None, "Checkpoints 3 x Block.")


def test_checkpointing_clips_as_eager_does(answer):
    answer("small", "eager", Case(clip=True))
    found = answer("small", "checkpoint", Case(clip=True))
    assert found["equal"] and "follows backward" in found["note"]


def test_other_training_is_not_equal_and_says_where(answer):
    answer("small", "eager")
    found = answer("small", "checkpoint", Case(optimizer="momentum"))
    assert (found["equal"], found["first_result_difference"]) == (False, 0)
    assert found["last_result_difference"] > 0
    assert "momentum_buffer of " in found["note"]


def test_without_eager_equality_is_not_known(answer):
    assert "equal" not in answer("small", "checkpoint")


@pytest.mark.parametrize(
    ("model", "mode", "graphs", "breaks"), [("small", "eval", 1, 0), ("broken_graph", "train", 2, 1)]
)
def test_graphs_and_breaks_are_counted(answer, model, mode, graphs, breaks):
    answer(model, "eager", Case(mode=mode))
    found = answer(model, "compile", Case(mode=mode), backend="eager")
    assert found["status"] == "ok", found
    assert (found["graphs"], found["graph_breaks"], found["equal"]) == (graphs, breaks, True)


def test_the_compilers_settings_reach_it(answer, monkeypatch):
    seen = []
    monkeypatch.setattr(torch, "compile", lambda f, **how: seen.append((how, config.activation_memory_budget)) or f)
    answer("small", "compile", backend="aot_eager", dynamic=True, activation_memory_budget=0.25)
    assert seen == [({"backend": "aot_eager", "dynamic": True}, 0.25)]


def test_running_out_of_memory_is_told_from_other_failures(answer):
    assert answer("greedy", "eager")["status"] == "out of memory"
    refused = answer("pointing", "lowtide")
    assert refused["status"] == "failed"
    assert "models.py" in refused["cause"]


def test_a_model_that_cannot_be_built_is_refused(answer, monkeypatch):
    assert "absent" in answer("absent", "eager")["refusal"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "CUDA" in answer("small", "eager", Case(device="cuda"))["refusal"]


def test_inductor_without_a_compiler_gets_the_install_command():
    error = RuntimeError("InvalidCxxCompiler: No working C++ compiler found in torch._inductor.config.cpp.cxx")
    assert "needs a C++ compiler. Run: " in worker.failure(error)["cause"]


def test_on_cuda_the_peak_is_reset_once_the_device_is_idle_and_the_cache_empty(monkeypatch, tmp_path):
    calls = []
    for name in ("synchronize", "empty_cache", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: calls.append(name))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda *_: 512)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda *_: 2048)
    monkeypatch.setattr(torch.cuda.memory, "_record_memory_history", lambda enabled="all": calls.append(enabled))
    monkeypatch.setattr(torch.cuda.memory, "_dump_snapshot", lambda path: Path(path).write_text("snapshot"))
    meter = meters.meter_for(Cuda(torch.device("cuda:0")))
    meter.forget_peak()
    written = meter.snapshot(lambda: calls.append("step"), None, str(tmp_path / "eager"))
    assert calls == ["synchronize", "empty_cache", "reset_peak_memory_stats", "all", "step", "synchronize", None]
    assert (meter.peak_bytes, meter.reserved_peak_bytes) == (512, 2048)
    assert [str(path) for path in tmp_path.iterdir()] == [written]
