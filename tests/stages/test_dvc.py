"""dvc.yaml and conf/, without running a stage."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from stages.hydra_plugins.lowtide_conf import conf_digest
from stages.inputs import code_of, keys_by_stage
from stages.scratch import copy_project
from tests.formats.hostile import HOSTILE

ROOT = Path(__file__).parents[2]
SETTINGS = keys_by_stage()


def packages(stage):
    return {path.relative_to(ROOT / "src/lowtide").parts[0] for path in code_of(stage) if "src" in path.parts[-5:]}


@pytest.mark.parametrize(
    ("stage", "used", "unused"),
    [
        ("load", {"capture", "zoo"}, {"solve", "report", "runtime"}),
        ("profile", {"measure", "device"}, {"solve", "report", "zoo"}),
        ("reorder", {"solve"}, {"capture", "measure", "report"}),
        ("report", {"report"}, {"capture", "measure"}),
        ("compare", {"runtime", "solve"}, {"report"}),
    ],
)
def test_a_stage_depends_on_the_packages_that_it_runs_and_on_no_other(stage, used, unused):
    assert used <= packages(stage)
    assert not unused & packages(stage)


def test_files_that_are_not_python_count_as_code():
    assert ROOT / "src/lowtide/device/cpu_arena.cpp" in code_of("profile")
    assert ROOT / "src/lowtide/report/page.css" in code_of("report") - code_of("remat_spill") - code_of("verify")


@pytest.mark.parametrize("stage", SETTINGS)
def test_a_stage_depends_on_its_inputs_and_on_each_setting_that_it_reads(stage):
    declared = yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"][stage]
    assert declared.get("do", declared)["deps"][0].startswith(f"artifacts/inputs/{stage}")
    read = set(re.findall(r"settings\(\)\.(\w+)", (ROOT / f"stages/{stage}.py").read_text()))
    assert read and read - {"models", "model_dump"} <= {key.partition(".")[0] for key in SETTINGS[stage]}


def compose(folder, *overrides):
    done = subprocess.run(
        [sys.executable, "-m", "stages.compose", *overrides], cwd=folder, capture_output=True, text=True
    )
    return yaml.safe_load((folder / "params.yaml").read_text()) if done.returncode == 0 else done.stderr


@pytest.fixture
def project(tmp_path):
    copy_project(tmp_path)
    return tmp_path


def test_params_yaml_is_the_composition_of_conf(project):
    current = yaml.safe_load((ROOT / "params.yaml").read_text())
    assert current == compose(project), "run `make params`, and commit params.yaml"


def test_a_new_model_file_joins_the_full_suite_and_brings_its_aliases(project):
    (project / "conf/model/new-1_3b.yaml").write_text(
        "# @package models\nnew-1_3b: {torchvision: x, aliases: [new-1.3b]}"
    )
    assert set(compose(project)["models"]) == {path.stem for path in (project / "conf/model").iterdir()}
    assert list(compose(project, "model=new-1.3b")["models"]) == ["new-1_3b"]


def test_a_model_depends_on_its_own_factory_or_config_file(project):
    for path in ("nets/mine.py", "hub/small/config.json"):
        (project / path).parent.mkdir(parents=True)
        (project / path).touch()
    (project / "conf/model/mine.yaml").write_text(
        "# @package models\nmine: {factory: 'nets.mine:make'}\nsmall: {transformers: hub/small}"
    )
    composed = compose(project, "model=mine", "compare.models=[small,vit]")
    assert composed["model_files"] == {"mine": "nets/mine.py", "small": "hub/small/config.json"}
    assert composed["compared"] == {"small": "hub/small/config.json"}


@pytest.mark.parametrize(("suite", "count"), [("quick", 3), ("paper", 10)])
def test_a_suite_chooses_its_models_only(project, suite, count):
    assert len(compose(project, f"suite={suite}")["models"]) == count


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("solver.timeot=3", ["solver.timeot", "solver.timeout", "solver.seed"]),
        ("batch_size=3", ["'batch_size'", "batch_sizes", "suite"]),
        ("solver.timeout=soon", ["solver.timeout", "number"]),
        ("model=resnet81", ["resnet81", "vgg11"]),
    ],
)
def test_a_mistyped_override_is_refused_with_the_valid_choices(project, override, words):
    message = compose(project, override)
    assert all(word in message for word in words)
    assert "Traceback" not in message


@pytest.mark.parametrize("name", HOSTILE)
def test_a_model_file_past_the_limits_is_refused_before_hydra_reads_it(project, name):
    text, cause = HOSTILE[name]
    (project / "conf/model/odd.yaml").write_text(f"# @package models\n{text}")
    message = compose(project, "model=odd")
    assert re.search(f"odd.yaml: .*{cause}", message) and "Traceback" not in message


def test_the_digest_follows_values_and_not_comments(project):
    path, first = project / "conf/solver/glpk.yaml", conf_digest(project / "conf")
    path.write_text("# a comment\nname:   glpk\n")
    assert conf_digest(project / "conf") == first
    path.write_text("name: highs\n")
    assert conf_digest(project / "conf") != first
