import csv
import json
import subprocess
import sys

import pytest

from lowtide.analysis.compare import CompareSettings, Method, as_csv, as_json, choose_methods, compare, compare_case
from lowtide.core.errors import InputError
from lowtide.device.resident import is_supported
from lowtide.formats.buffers import read_buffers
from lowtide.zoo.spec import Case, ModelSpec
from tests.analysis.compare import models

SMALL = ModelSpec("small", factory=f"{models.__name__}:small")
MIB = 2**20


@pytest.mark.skipif(not is_supported(), reason="peaks are measured under Linux")
def test_fresh_processes_measure_the_peaks_that_arithmetic_gives(tmp_path):
    found = compare(
        f"{models.__name__}:tall", methods="eager,lowtide", budget="70%", timeout=1, steps=2, snapshots=tmp_path
    )
    eager, planned = found.rows
    assert (eager.status, planned.status) == ("ok", "ok"), str(found)
    # The input and each block's result, and the loss's three: log-softmax, its gradient and its input's gradient.
    expected_bytes = (1 + models.DEPTH + 3) * models.ACTIVATION_BYTES
    assert eager.warm_peak_bytes == pytest.approx(expected_bytes, abs=4 * MIB)
    assert eager.cold_peak_bytes == pytest.approx(expected_bytes, abs=4 * MIB)
    assert planned.promised_peak_bytes <= 0.71 * expected_bytes
    assert planned.promised_peak_bytes - MIB <= planned.warm_peak_bytes < eager.warm_peak_bytes
    assert planned.compression_ratio == eager.warm_peak_bytes / planned.warm_peak_bytes
    assert planned.speedup == eager.step_s / planned.step_s
    assert (planned.equal, planned.state_difference) == (True, 0)

    buffers = read_buffers(tmp_path / "eager.csv").buffers
    live = [sum(b.size_bytes for b in buffers if b.lower <= each.lower < b.upper) for each in buffers]
    assert max(live) == pytest.approx(expected_bytes, abs=MIB)
    assert json.loads(json.dumps(as_json(found), allow_nan=False))["rows"][1]["snapshot"] == planned.snapshot
    assert [line["label"] for line in csv.DictReader(as_csv(found).splitlines())] == ["eager", "lowtide 70%"]
    assert f"{planned.compression_ratio:.2f}x" in str(found)


def starting_with(tmp_path, code):
    """A method whose process runs this before anything else."""
    (tmp_path / "sitecustomize.py").write_text(f"import os, signal, sys, time\n{code}")
    return Method("eager", "eager", environment={"PYTHONPATH": str(tmp_path)})


@pytest.mark.parametrize(
    ("code", "status", "cause"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed", "out of memory"),
        ("os.kill(os.getpid(), signal.SIGTERM)", "killed", "signal 15"),
        ("print('last words', flush=True); os._exit(3)", "failed", "status 3: last words"),
        ("time.sleep(600)", "timed out", "0.2 s"),
    ],
)
def test_a_process_that_gives_no_answer_is_a_row_with_its_cause(tmp_path, code, status, cause):
    settings = CompareSettings(method_timeout_s=0.2 if status == "timed out" else 600)
    found = compare_case(SMALL, Case(), [starting_with(tmp_path, code)] * 2, settings)
    assert [row.status for row in found.rows] == [status] * 2
    assert cause in found.rows[0].cause
    assert f"{status}: {found.rows[0].cause}" in str(found)


def test_each_process_starts_with_no_stored_plans_and_no_compiled_graphs(tmp_path, monkeypatch):
    for name in ("cache/plans", "inductor"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.setenv("LOWTIDE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    seen = "sorted(os.listdir(os.environ['LOWTIDE_CACHE'])), os.path.exists(os.environ['TORCHINDUCTOR_CACHE_DIR'])"
    method = starting_with(tmp_path, f"print({seen}, flush=True); os._exit(1)")
    cause = compare_case(SMALL, Case(), [method], CompareSettings()).rows[0].cause
    assert "'kernels'" in cause
    assert "plans" not in cause
    assert cause.endswith("False")


def test_inference_skips_checkpointing_and_the_budget_that_it_would_give():
    found = compare_case(
        SMALL, Case(mode="eval"), choose_methods("lowtide,checkpoint", "checkpoint"), CompareSettings()
    )
    assert [(row.method, row.status) for row in found.rows] == [("checkpoint", "skipped"), ("lowtide", "skipped")]


def test_each_budget_gets_one_row_and_eager_leads():
    chosen = choose_methods(["lowtide", "compile", "eager"], [None, "min", "min"], activation_memory_budget=[0, 0.5])
    labels = ["eager", "compile inductor 0", "compile inductor 0.5", "lowtide", "lowtide min"]
    assert [method.label for method in chosen] == labels


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"methods": "eagre"}, "Did you mean 'eager'"),
        ({"methods": []}, "unknown method"),
        ({"budget": "lots"}, "not understood"),
        ({"budget": "checkpoint", "methods": "lowtide"}, "add it to the methods"),
        ({"backend": "inducter"}, "Did you mean 'inductor'"),
        ({"activation_memory_budget": 1.5}, "from 0 to 1"),
        ({"activation_memory_budget": 0.5, "backend": "eager"}, "ignores"),
        ({"steps": 0}, "above zero"),
        ({"method_timeout": 0}, "above zero"),
        ({"snapshots": __file__}, "cannot write snapshots"),
        ({"ranks": 2}, "one process"),
        ({"batchsize": 2}, "Did you mean 'batch_size'"),
    ],
)
def test_bad_settings_are_refused_before_any_process_starts(monkeypatch, settings, message):
    monkeypatch.setattr("lowtide.analysis.compare.run_job", None)
    with pytest.raises(InputError, match=message):
        compare("resnet18", **settings)


def test_the_command_prints_one_object_and_leaves_torch_to_its_workers():
    flags = "compare resnet18 --mode eval --methods checkpoint,lowtide --budget checkpoint --json"
    program = (
        f"import sys; from lowtide.cli.main import main; sys.exit(main({flags.split()}) or 'torch' in sys.modules)"
    )
    found = json.loads(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    assert [row["label"] for row in found["rows"]] == ["checkpoint", "lowtide checkpoint"]
