import runpy
from pathlib import Path

import pandas as pd

from lowtide.analysis.compare import Row


def test_each_method_is_set_beside_its_own_models_eager_until_the_time_is_up(tmp_path, monkeypatch):
    clock = [0.0]

    def run_job(job):
        assert job.leads == (job.method.label == "eager") and clock[0] + job.settings.method_timeout_s == 100
        clock[0] += 10
        size = {"vit": 2, "gpt2": 6}[job.spec.name] // (2 if job.method.kind == "lowtide" else 1)
        return Row(job.method.kind, job.method.label, "ok", step_s=1 / size, warm_peak_bytes=size * 2**20), ""

    main = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "cuda_suite.py"))["main"]
    monkeypatch.setitem(main.__globals__, "run_job", run_job)
    monkeypatch.setitem(main.__globals__, "run_checks", lambda *_: True)
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    assert main(["--device=cpu", "--models", "vit", "gpt2", "--timeout=100", f"--output={tmp_path / 't.csv'}"]) == 0
    table = pd.read_csv(tmp_path / "t.csv").set_index(["method", "model"]).sort_index()
    assert table.loc["lowtide min", ["allocated_mib", "peak_over_eager", "time_over_eager"]].values.tolist() == [
        [3, 0.5, 2],
        [1, 0.5, 2],
    ]
    assert list(table[table.status == "skipped"].index) == [("lowtide", "gpt2"), ("lowtide", "vit")]
