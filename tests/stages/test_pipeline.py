"""The real pipeline under DVC, on a tiny model and a broken one."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from stages.scratch import copy_project

MODELS = """# @package models
tiny:
  factory: lowtide.zoo.networks:transformer
  options: {d_model: 16, nhead: 1, num_encoder_layers: 1, num_decoder_layers: 1, dim_feedforward: 32}
  inputs: [[10, batch, 16], [20, batch, 16]]
broken:
  factory: lowtide.zoo.networks:absent
"""
SETTINGS = ("model=pair", "modes=[train]", "batch_sizes=[8]", "remat_spill.savings=[0.25]", "solver.timeout=1")


def python(folder, *arguments, **variables):
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    environment = os.environ | {"PATH": path, "DVC_SITE_CACHE_DIR": str(folder / "build")} | variables
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rows(folder):
    with (folder / "results/results.csv").open() as file:
        return {row["model"]: row for row in csv.DictReader(file)}


def stages_run(output):
    return set(re.findall(r"Running stage '(\w+)", output))


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    copy_project(folder)
    (folder / ".dvc/config.local").write_text("[core]\nno_scm = true\n")
    (folder / "conf/model/pair.yaml").write_text(MODELS)
    python(folder, "stages.compose", *SETTINGS, "profile.threads=1", "verify.max_step_s=60")
    output = python(folder, "dvc", "repro")
    return folder, output, rows(folder), json.loads((folder / "results/summary.json").read_text())


def test_each_lever_lowers_the_peak_and_the_plan_matches_eager(first_run):
    row = first_run[2]["tiny"]
    eager, ordered = float(row["simulated.peak_mem_usage"]), float(row["node_ordering.peak_mem_usage"])
    assert float(row["node_ordering.bound"]) <= ordered < eager
    assert float(row["address_generation.peak_mem_usage"]) >= ordered
    for lever in ("rematerialization", "spilling", "joint"):
        assert float(row[f"{lever}.savings_0.25.reached"]) >= 0.25
    assert (row["basis"], row["node_ordering.verification"]) == ("simulated from measured costs", "SUCCESS")


def test_a_failing_case_keeps_its_row_and_is_counted_last(first_run):
    _, output, found, summary = first_run
    assert "absent" in found["broken"]["load_model.error"]
    assert (summary["cases"], summary["failed"]) == (2, 1)
    assert "1 of 2 cases failed" in "".join(output.splitlines()[-8:])


def test_a_second_run_runs_nothing(first_run):
    assert stages_run(python(first_run[0], "dvc", "repro")) == set()


def test_a_hand_edit_of_a_solver_setting_reruns_the_solvers_without_torch(first_run, tmp_path):
    folder = first_run[0]
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    (folder / "params.yaml").write_text((folder / "params.yaml").read_text().replace("timeout: 1", "timeout: 5e-1"))
    ran = stages_run(python(folder, "dvc", "repro", PYTHONPATH=str(tmp_path)))
    assert ran >= {"reorder", "address", "remat_spill"}
    assert not ran & {"load", "profile"}
    row = rows(folder)["tiny"]
    assert row["node_ordering.verification.reason"] == "torch is not installed"
    assert float(row["joint.savings_0.25.reached"]) >= 0.25
