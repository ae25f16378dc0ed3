"""dvc.yaml and conf/, without running a stage."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from stages.common import STAGES
from stages.hydra_plugins.lowtide_conf import conf_digest
from stages.scratch import copy_project

ROOT = Path(__file__).parents[2]
PIPELINE = {
    name: stage.get("do", stage) for name, stage in yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"].items()
}


def source_of(module):
    stem = ROOT / ("src" if module.startswith("lowtide") else "") / module.replace(".", "/")
    return next((path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()), None)


def imported_files(module):
    """The project's files that this module can import, inside functions too."""
    found, waiting = set(), [module]
    while waiting:
        name = waiting.pop()
        if name.startswith(("lowtide.", "stages.")) and (path := source_of(name)) and path not in found:
            found.add(path)
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom):
                    waiting += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
                elif isinstance(node, ast.Import):
                    waiting += [alias.name for alias in node.names]
    return found


@pytest.mark.parametrize("stage", [*STAGES, "report"])
def test_a_stage_depends_on_the_code_that_it_imports_and_on_no_other(stage):
    declared = [ROOT / dep for dep in PIPELINE[stage]["deps"] if not dep.startswith("artifacts")]
    imported = imported_files(f"stages.{stage}")
    assert [path for path in imported if not any(path.is_relative_to(dep) for dep in declared)] == []
    assert [dep for dep in declared if not any(path.is_relative_to(dep) for path in imported)] == []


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


@pytest.mark.parametrize(("suite", "count"), [("quick", 3), ("paper", 10)])
def test_a_suite_chooses_its_models_only(project, suite, count):
    assert len(compose(project, f"suite={suite}")["models"]) == count


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("solver.timeot=3", ["solver.timeot", "solver.timeout", "solver.seed"]),
        ("model=resnet81", ["resnet81", "vgg11"]),
    ],
)
def test_a_mistyped_override_is_refused_with_the_valid_choices(project, override, words):
    message = compose(project, override)
    assert all(word in message for word in words)
    assert "Traceback" not in message


def test_the_digest_follows_values_and_not_comments(project):
    path, first = project / "conf/solver/glpk.yaml", conf_digest(project / "conf")
    path.write_text("# a comment\nname:   glpk\n")
    assert conf_digest(project / "conf") == first
    path.write_text("name: highs\n")
    assert conf_digest(project / "conf") != first
