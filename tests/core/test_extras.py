import shlex
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lowtide.core import extras
from lowtide.core.errors import InputError


def test_a_present_module_is_returned():
    assert extras.require("torch.nn") is torch.nn


def test_a_missing_package_gets_a_command_for_this_interpreter_that_keeps_its_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchaudio", None)
    monkeypatch.setattr(extras, "PathFinder", SimpleNamespace(find_spec=lambda _: True))
    with pytest.raises(InputError, match="torchaudio, which is not installed") as refusal:
        extras.require("torchaudio")
    pinned = f"torch=={torch.__version__.partition('+')[0]}"
    command = shlex.split(str(refusal.value).partition("Run: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", "torchaudio>=2.11", pinned]


def test_a_package_that_breaks_on_import_is_told_from_a_missing_one(tmp_path, monkeypatch):
    (tmp_path / "mismatched.py").write_text("raise RuntimeError('operator nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"cannot be imported \(operator nms.*--upgrade mismatched$"):
        extras.require("mismatched")


@pytest.mark.parametrize(("program", "start"), [("uv", "uv pip install --python"), ("", "ensurepip &&")])
def test_an_environment_without_pip_gets_a_command_that_works_there(monkeypatch, program, start):
    monkeypatch.setattr(extras, "PathFinder", SimpleNamespace(find_spec=lambda _: None))
    monkeypatch.setattr(extras.shutil, "which", lambda name: name == program)
    assert start in extras.install_command("pandas")


def test_the_compilers_command_is_that_of_this_system(monkeypatch):
    monkeypatch.setattr(extras.shutil, "which", lambda name: name == "dnf")
    assert extras.compiler_command() == "dnf install gcc-c++"


def test_the_commands_ask_for_what_the_project_declares():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = set(project["dependencies"]).union(*project["optional-dependencies"].values())
    assert set(extras.REQUIREMENTS.values()) <= declared
