import re
from pathlib import Path

import pytest

from lowtide.core.errors import InputError
from stages.common import params
from stages.hydra_plugins.lowtide_conf import conf_digest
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
        params.cache_clear()

    yield write
    params.cache_clear()


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("timeout:", "timeot:", r"'solver.timeot'.*Did you mean 'solver.timeout'.*solver.seed"),
        ("timeout: .*", "timeout: soon", "solver.timeout is 'soon'; it must be a number"),
        ("timeout: .*", "timeout: .nan", "solver.timeout is nan"),
        ("costs: .*", "costs: guess", "profile.costs 'guess'.*estimate, measure"),
        ("- train", "- trian", "mode 'trian'.*eval, train"),
        ("- eval", "- train", "modes lists 'train' twice"),
        (r"batch_sizes:(\n- .*)+", "batch_sizes: 4", r"must be a list, such as \[4\]"),
        (r"batch_sizes:(\n- .*)+", "batch_sizes: [1.5]", r"batch_sizes\[0\] is 1.5"),
        ("- 0.25", "- 25", r"savings\[1\] is 25"),
        (r"savings: \[\]", "savings: [0.3]", "verify.savings 0.3.*0.25"),
        ("name: glpk", "name: glkp", "'glkp'.*glpk, .*highs"),
        ("torchvision:", "torchvison:", "torchvison.*torchvision"),
        (r"  alexnet:\n", r"  alex.net:\n", "'alex.net' may hold only"),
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
    assert params()["remat_spill"][key] == number


def test_only_the_artifacts_of_other_models_are_cleared(edit):
    edit("jobs: .*", "jobs: 1")
    for model in ("alexnet", "retired"):
        Path("artifacts/load", model).mkdir(parents=True)
    clear_other_models()
    assert [path.name for path in Path("artifacts/load").iterdir()] == ["alexnet"]
