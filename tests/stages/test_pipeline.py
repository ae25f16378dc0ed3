"""The real pipeline under DVC, on a tiny model, a broken one and one that is not installed."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from lowtide.planning.request import GPU_OWN_BYTES
from stages.scratch import copy_project
from tests.report.browser import browser, show, words  # noqa: F401 (fixtures)

FACTORY = """from torch import nn

def make():
    return nn.Transformer(16, 1, 1, 1, dim_feedforward=32)
"""
MODELS = {
    "tiny": "{factory: 'mine:make', inputs: [[10, batch, 16], [20, batch, 16]]}",
    "broken": "{factory: 'late:make', inputs: [[10, batch, 16], [20, batch, 16]]}",
    "optional": "{torchvision: alexnet, requires: [no_such_package]}",
}
SETTINGS = (
    *("modes=[train]", "batch_sizes=[8]", "remat_spill.savings=[0.25]", "solver.timeout=1", "profile.threads=1"),
    *("verify.max_step_s=60", "report.draw=dot", "report.trace=true"),
    *("compare.models=[tiny]", "compare.methods=[eager]", "compare.budget=null", "compare.steps=2"),
)


def python(folder, *arguments, fails=False, **variables):
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    environment = os.environ | {"PATH": path, "DVC_SITE_CACHE_DIR": str(folder / "build")} | variables
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr


def machine(folder, remote, models):
    """A copy of the project that shares a folder remote, with these models selected."""
    copy_project(folder)
    (folder / ".dvc/config.local").write_text(
        f"[core]\nno_scm = true\nremote = team\n['remote \"team\"']\nurl = {remote}\n"
    )
    (folder / "mine.py").write_text(FACTORY)
    (folder / "late.py").write_text("import mine\ndef make():\n    open('absent')\n    return mine.make()\n")
    for name, spec in MODELS.items():
        (folder / f"conf/model/{name}.yaml").write_text(f"# @package models\n{name}: {spec}\n")
    python(folder, "stages.compose", f"model=[{models}]", *SETTINGS)
    return folder


def rows(folder):
    with (folder / "results/results.csv").open() as file:
        return {row["model"]: row for row in csv.DictReader(file)}


def stages_run(output):
    return set(re.findall(r"Running stage '([\w@]+)", output))


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    return tmp_path_factory.mktemp("remote")


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, remote):
    """Two machines take some models each, and a third pulls them into one report."""
    for models, targets in (("tiny", ["verify", "compare"]), ("broken,optional", ["verify"])):
        worker = machine(tmp_path_factory.mktemp("worker"), remote, models)
        python(worker, "dvc", "repro", *targets)
        python(worker, "dvc", "push", "--run-cache")
    folder = machine(tmp_path_factory.mktemp("project"), remote, "tiny,broken,optional")
    output = python(folder, "dvc", "repro", "--pull", fails=True)
    summary, page = ((folder / "results" / name).read_text("utf-8") for name in ("summary.json", "report.html"))
    return folder, output, rows(folder), json.loads(summary), page


def test_models_that_ran_on_other_machines_are_only_gathered(first_run):
    assert stages_run(first_run[1]) == {"settings", "breakdown", "report"}


def test_each_lever_lowers_the_peak_and_the_plan_matches_eager(first_run):
    row = first_run[2]["tiny"]
    eager, ordered = float(row["simulated.peak_mem_usage"]), float(row["node_ordering.peak_mem_usage"])
    assert float(row["node_ordering.bound"]) <= ordered < eager
    assert float(row["address_generation.peak_mem_usage"]) >= ordered
    for lever in ("rematerialization", "spilling", "joint"):
        assert float(row[f"{lever}.savings_0.25.reached"]) >= 0.25
    assert (row["basis"], row["node_ordering.verification"]) == ("simulated from measured costs", "SUCCESS")
    assert [row[f"solver.{name}"] for name in ("name", "method", "timeout", "seed")] == ["glpk", "search", "1.0", "0"]
    assert float(row["node_ordering.solver_time"]) > 0


def test_a_failing_case_keeps_its_row_and_is_counted_last(first_run):
    _, output, found, summary, _ = first_run
    assert "absent" in found["broken"]["load_model.error"]
    assert (summary["cases"], summary["failed"]) == (2, 1)
    last = "".join(output.splitlines()[-10:])
    assert "1 of 2 cases failed" in last
    assert "not installed: optional" in last
    assert f"{summary['verified']} of {summary['verified']} plans" in last and summary["verified"] >= 2


def test_the_tables_the_comparison_and_the_exports_are_written(first_run):
    results = first_run[0] / "results"
    assert "tiny train batch 8,measured,mm," in (results / "profile/train/operators.csv").read_text()
    assert json.loads((results / "compare/tiny/methods.json").read_text())["rows"][0]["status"] == "ok"
    assert {path.name for path in (results / "cases").iterdir()} == {
        "README.txt",
        "tiny-train-8.dot",
        "tiny-train-8.trace.json",
    }


def test_the_page_shows_the_tables_figures_the_real_runs_and_the_failure(first_run, show):  # noqa: F811
    _, _, found, summary, page = first_run
    tab, row = show(page), found["tiny"]
    assert "1 of 2 cases failed" in (failure := words(tab.locator("details.failure"))) and "absent" in failure
    header = words(tab.locator("header"))
    assert f"{summary['verified']} plans ran beside eager" in header
    assert (
        "Plans came from the search; the ILP solver glpk" in header and "1 s of work for each solve. Seed: 0." in header
    )
    runs = tab.locator("figure", has_text="Measured use")
    assert (runs.locator(".tag").inner_text(), words(runs).count("same bits")) == ("measured", summary["verified"])
    columns = "simulated", "address_generation", "rematerialization.savings_0.25"
    eager, ordered, recomputed = (float(row[f"{name}.peak_mem_usage"]) for name in columns)
    savings = tab.locator(".cases tr", has_text="tiny").locator("b").all_inner_texts()
    assert [float(each.rstrip("%")) for each in savings[:2]] == pytest.approx(
        [100 * (1 - ordered / eager), 100 * (1 - recomputed / ordered)], abs=0.051
    )
    assert tab.locator(".levers .tag").first.inner_text() == "simulated"
    tab.locator(".cases a", has_text="broken").click()
    assert "absent" in tab.inner_text("#chosen pre")


def test_a_run_for_sharded_gpus_that_are_not_there_calls_nothing_measured_or_simulated(first_run, show, tmp_path):  # noqa: F811
    folder = shutil.copytree(first_run[0], tmp_path / "project", symlinks=True)
    changes = "profile.costs=estimate", "verify.enabled=false", "remat_spill.levers=[remat]"
    sharded = "device=cuda", "ranks=4", "shard=true", "link_rate=50"
    python(folder, "stages.compose", "model=[tiny]", *SETTINGS, *changes, *sharded)
    for stage in ("load", "profile", "reorder", "address", "remat_spill", "verify"):
        python(folder, f"stages.{stage}", "tiny")
    python(folder, "stages.report")
    row = rows(folder)["tiny"]
    assert (row["ranks"], row["shard"], float(row["link_rate"])) == ("4", "True", 50)
    peaks_gib = (float(row[f"{name}.peak_mem_usage"]) for name in ("simulated", "node_ordering", "address_generation"))
    assert all(each * 2**30 > GPU_OWN_BYTES for each in peaks_gib)
    tab = show((folder / "results/report.html").read_text("utf-8"), phone=True)
    assert set(tab.locator(":is(figcaption, .lead) .tag").all_inner_texts()) == {"estimated"}
    assert "No plan of this case was run beside eager" in tab.inner_text("#chosen")


def test_a_failed_case_is_tried_again_and_then_nothing_runs(first_run):
    folder = first_run[0]
    (folder / "absent").touch()
    python(folder, "dvc", "checkout", "--force", "--allow-missing")  # as `dvc exp run` does first
    assert not {name for name in stages_run(python(folder, "dvc", "repro")) if name.endswith("@tiny")}
    assert rows(folder)["broken"]["node_ordering.verification"] == "SUCCESS"
    assert stages_run(python(folder, "dvc", "repro")) == set()


def test_a_machine_without_torch_is_refused_what_needs_it_and_solves_the_rest_to_the_same_bytes(first_run, tmp_path):
    folder = first_run[0]
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    solved = {path: path.read_bytes() for path in folder.glob("artifacts/[ar][de]*/tiny/*")}
    without_torch = partial(python, folder, PYTHONPATH=str(tmp_path))
    assert "remat_spill.levers=[remat,spill,joint]" in without_torch("stages.remat_spill", "tiny", fails=True)
    assert "verify.enabled=false" in without_torch("stages.verify", "tiny", fails=True)
    outputs = [without_torch(f"stages.{stage}", "tiny") for stage in ("reorder", "address")]
    outputs.append(python(folder, "stages.remat_spill", "tiny"))
    assert "finished before" not in "".join(outputs)
    assert len(solved) > 6 and solved == {path: path.read_bytes() for path in solved}
    python(folder, "dvc", "checkout", "--force")


def test_an_edit_to_a_factory_reruns_its_model_alone(first_run):
    (first_run[0] / "mine.py").write_text(FACTORY.replace("32", "64"))
    assert json.loads(python(first_run[0], "dvc", "status", "--json")).keys() == {"load@tiny", "compare@tiny"}
