"""The wheel, built from the source archive as an installer would, and run from an unpacked copy in another folder."""

import email
import os
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import lowtide
from lowtide.zoo.spec import known_specs

ROOT = Path(__file__).parents[1]


def built(source, target, folder):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", folder / target]
    subprocess.run(command, cwd=source, check=True, capture_output=True)
    return next((folder / target).iterdir())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    with tarfile.open(built(ROOT, "sdist", folder)) as archive:
        archive.extractall(folder / "source", filter="data")
    with zipfile.ZipFile(built(next((folder / "source").iterdir()), "wheel", folder)) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def run(site, program):
    """With none of the pipeline's packages."""
    start = "import sys; sys.modules.update(dict.fromkeys(['dvc', 'hydra', 'pandas', 'pyomo', 'stages']))\n"
    start += f"import lowtide; assert lowtide.__file__.startswith({str(site)!r})\n"
    environment = os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", start + program]
    done = subprocess.run(command, cwd=site.parent, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_wheel_holds_the_package_and_the_model_configs_and_nothing_else(site):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}

    sources = {path for path in files(ROOT / "src/lowtide") if "__pycache__" not in path.parts}
    assert files(site / "lowtide") == sources | {"zoo/configs" / path for path in files(ROOT / "conf/model")}
    assert {path.suffix for path in files(site / "lowtide")} <= {".py", ".typed", ".cpp", ".h", ".css", ".js", ".yaml"}
    assert {path.name for path in site.iterdir()} == {"lowtide", f"lowtide-{lowtide.__version__}.dist-info"}


def test_a_plain_install_brings_the_model_libraries_and_not_the_pipelines(site):
    metadata = email.message_from_string(next(site.glob("*.dist-info/METADATA")).read_text())
    plain = {re.split("[<>]", line)[0] for line in metadata.get_all("Requires-Dist") if "extra ==" not in line}
    small = {"numpy", "pyyaml", "tqdm", "proclimits", "psutil"}
    assert plain == {"torch", "torchvision", "transformers", "numba", "llvmlite", *small}


def test_help_and_version_import_nothing_slow(site):
    program = """
from contextlib import suppress
from importlib.metadata import entry_points
for flag in ("--version", "--help"):
    with suppress(SystemExit):
        entry_points(group="console_scripts")["lowtide"].load()([flag])
assert not {"torch", "numba", "numpy"} & sys.modules.keys()
"""
    assert run(site, program).startswith(f"lowtide {lowtide.__version__}\nusage: lowtide")


def test_the_installed_copy_knows_the_models_and_has_its_arena(site):
    program = """
from lowtide.device.arena import arena
from lowtide.zoo.spec import known_specs
assert arena() is not None
print(*known_specs())
"""
    assert run(site, program).split() == list(known_specs())
