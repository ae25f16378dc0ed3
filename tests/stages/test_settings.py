import re
from pathlib import Path
from typing import get_args

import pytest

from lowtide.core.errors import InputError
from lowtide.report.case import LEVERS
from lowtide.zoo.spec import MODES
from stages import schema
from stages.hydra_plugins.lowtide_conf import conf_digest
from stages.schema import settings, written
from stages.settings import clear_other_models, validate

PARAMS = (Path(__file__).parents[2] / "params.yaml").read_text()


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Edits a copy of params.yaml, as a person would."""
    monkeypatch.chdir(tmp_path)

    def write(pattern, replacement):
        current = re.sub("conf_digest: .*", f"conf_digest: {conf_digest()}", PARAMS)
        text, count = re.subn(pattern, replacement, current, count=1)
        assert count
        Path("params.yaml").write_text(text)
        settings.cache_clear(), written.cache_clear()

    yield write
    settings.cache_clear(), written.cache_clear()


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("timeout:", "timeot:", r"'solver.timeot'.*Did you mean 'solver.timeout'.*solver.seed"),
        ("timeout: .*", "timeout: soon", "solver.timeout is 'soon'; it should be a valid number"),
        ("timeout: .*", "timeout: .nan", "solver.timeout is nan"),
        ("costs: .*", "costs: guess", "profile.costs is 'guess'.*measure.*estimate"),
        ("- train", "- trian", r"modes\[0\] is 'trian'.*train.*eval"),
        ("- eval", "- train", "modes is .*lists 'train' twice"),
        (r"batch_sizes:(\n- .*)+", "batch_sizes: 4", r"should be a valid list, such as \[4\]"),
        (r"batch_sizes:(\n- .*)+", "batch_sizes: [1.5]", r"batch_sizes\[0\] is 1.5"),
        ("- 0.25", "- 25", r"savings\[1\] is 25"),
        (r"savings: \[\]", "savings: [0.3]", "verify.savings 0.3.*0.25"),
        ("name: glpk", "name: glkp", "'glkp'.*glpk, .*highs"),
        ("torchvision:", "torchvison:", "torchvison.*torchvision"),
        (r"  alexnet:\n", r"  alex.net:\n", "'alex.net'; a model's name may hold only"),
        ("jobs: .*", "model: {mine: {torchvision: vgg11}}", "@package models"),
        ("jobs: .*\n", "", "jobs is missing"),
        ("jobs: .*", "jobs: [", "not valid YAML"),
        ("  vit: stages.*\n", "", "`model_files`"),
        ("- resnet18", "- resnet81", "`compared`"),
        (r"include: \[\]", "include: ['(']", "regular expression"),
        ("- checkpoint", "- checkpiont", "checkpiont.*checkpoint"),
        ("conf_digest: .*", "conf_digest: old", "dvc exp run"),
    ],
)
def test_a_bad_setting_is_refused_by_name(edit, pattern, replacement, message):
    edit(pattern, replacement)
    with pytest.raises(InputError, match=message):
        validate()


@pytest.mark.parametrize(("key", "text", "number"), [("gap", "1e-5", 0.00001), ("spill_bytes_per_s", "6e9", 6 * 10**9)])
def test_exponents_are_numbers(edit, key, text, number):
    edit(rf"(remat_spill:(?:\n  .*)*?\n  {key}:).*", rf"\1 {text}")
    validate()
    assert getattr(settings().remat_spill, key) == number


def test_only_the_artifacts_of_other_models_are_cleared(edit):
    edit("jobs: .*", "jobs: 1")
    for model in ("alexnet", "retired"):
        Path("artifacts/load", model).mkdir(parents=True)
    clear_other_models()
    assert [path.name for path in Path("artifacts/load").iterdir()] == ["alexnet"]


def test_settings_from_before_a_key_was_added_still_run(edit):
    edit("  deepest: .*\n", "")
    validate()
    assert settings().verify.deepest


def test_the_choices_of_the_schema_are_the_librarys():
    assert get_args(schema.Mode) == MODES
    assert get_args(get_args(schema.RematSpill.model_fields["levers"].annotation)[0]) == tuple(LEVERS)
