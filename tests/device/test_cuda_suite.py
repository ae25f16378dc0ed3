import runpy
from pathlib import Path

import pandas as pd

SUITE = str(Path(__file__).parents[2] / "benchmarks" / "cuda_suite.py")
ROW = """
import json, pathlib, sys, time
row = json.loads(sys.argv[1])
time.sleep(600 * (row["model"] == "vit"))
assert row["label"] != "checkpoint"
size = {"llama-1b": 2, "gpt2": 6}[row["model"]] // (2 if row["method"] == "lowtide" else 1)
figures = {"step_s": 1 / size, "allocated_bytes": size * 2**20}
pathlib.Path(sys.argv[2], row["name"] + ".json").write_text(json.dumps(figures))
"""


def test_each_method_is_set_beside_its_own_models_eager_until_the_time_is_up(tmp_path, monkeypatch):
    main = runpy.run_path(SUITE)["main"]
    (tmp_path / "row.py").write_text(ROW)
    monkeypatch.setitem(main.__globals__, "ROW", tmp_path / "row.py")
    monkeypatch.setitem(main.__globals__, "run_checks", lambda *_: True)
    models = ["--models", "vit", "gpt2", "llama-1b"]
    assert main(["--device=cpu", *models, "--timeout=8", f"--output={tmp_path / 't.csv'}"]) == 0
    table = pd.read_csv(tmp_path / "t.csv").set_index(["model", "method"]).sort_index()
    figures = table.loc[[("llama-1b", "min"), ("gpt2", "no budget")], ["allocated_mib", "time_over_eager"]]
    assert figures.values.tolist() == [[1, 2], [3, 2]]
    assert table.status["gpt2", "checkpoint"] == "failed" and set(table.status["vit"]) == {"timed out"}
