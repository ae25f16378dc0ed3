"""What each stage depends on besides artifacts: its settings, and the code that it can import.

Both are written to one small file for each stage and model, under artifacts/inputs/, and DVC reruns a stage when its
file changes. DVC parses params.yaml again for each stage that lists a setting, which is too slow for 200 stages.
"""

import ast
import hashlib
import json
import re
import shutil
import uuid
from collections.abc import Iterable
from functools import cache, reduce
from operator import getitem
from pathlib import Path

from lowtide.core.errors import InputError
from lowtide.formats.files import read_json, write_text
from stages.common import ARTIFACTS, STAGES, inputs_path
from stages.schema import keys, settings

ROOT = Path(__file__).resolve().parent.parent
ATTEMPTS = Path("conf/attempts.json")
"""It lies among the settings, since `dvc exp run` first puts every artifact back as it was cached."""
_BUILDERS = ("load", "compare")
"""The stages that start from a model's definition."""


def keys_by_stage() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for key, stages in keys():
        for stage in stages:
            found.setdefault(stage, []).append(key)
    return found


def write_inputs() -> None:
    folder, values = ARTIFACTS / "inputs", settings().model_dump()
    attempts = _attempts()
    shutil.rmtree(folder, ignore_errors=True)

    def write(path: Path, stage: str, own: Iterable[str]) -> None:
        chosen = {key: reduce(getitem, key.split("."), values) for key in own}
        inputs = {"settings": chosen, "code": code_digest(stage), "attempt": attempts.get(f"{stage}@{path.stem}")}
        write_text(path, json.dumps(inputs, indent=2, sort_keys=True) + "\n")

    for stage, own in keys_by_stage().items():
        if stage in (*STAGES, "compare"):
            for model in values["compared" if stage == "compare" else "models"]:
                write(inputs_path(stage, model), stage, [*[f"models.{model}"] * (stage in _BUILDERS), *own])
        else:
            write(folder / f"{stage}.json", stage, own)


def ask_for_another_try(stages: Iterable[str]) -> None:
    """Each is a `STAGE@MODEL` that DVC has cached as a success. With inputs that no machine has had, it runs again."""
    attempts = _attempts() | {stage: uuid.uuid4().hex for stage in stages}
    write_text(ATTEMPTS, json.dumps(attempts, indent=2, sort_keys=True) + "\n")


def _attempts() -> dict[str, str]:
    found = read_json(ATTEMPTS) if ATTEMPTS.exists() else {}
    if not isinstance(found, dict):
        raise InputError(f"{ATTEMPTS} is damaged; delete it")
    return found


@cache
def code_digest(stage: str) -> str:
    digest = hashlib.sha256()
    for path in sorted(code_of(stage)):
        digest.update(repr((path.relative_to(ROOT).as_posix(), path.read_text(encoding="utf-8"))).encode())
    return digest.hexdigest()


def code_of(stage: str) -> set[Path]:
    """The project's modules that a stage can import or run, and the files beside them that they name."""
    found, waiting = set[Path](), [f"stages.{stage}"]
    while waiting:
        if (path := _source_of(waiting.pop())) and path not in found:
            names = _dotted_names(path)
            found |= {path, *(beside for beside in path.parent.iterdir() if beside.name in names)}
            waiting += names
    return found


def _source_of(module: str) -> Path | None:
    """The `lowtide` package itself is left out: it only names the public interface."""
    if not module.startswith(("lowtide.", "stages.")):
        return None
    stem = ROOT / ("src" if module.startswith("lowtide") else "") / module.replace(".", "/")
    return next((path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()), None)


@cache
def _dotted_names(path: Path) -> list[str]:
    """What a module imports, inside functions too, and each of its strings that could name a module or a file."""
    names = []
    for node in ast.walk(ast.parse(path.read_bytes(), str(path))):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"\w+(\.\w+)+", str(node.value)):
            names.append(str(node.value))
    return names
