"""Keeps each case that a stage has finished, so that a new batch size, a retry or a killed run does not redo it.

DVC deletes a stage's folder before it runs, so the copies lie in build/cases/. Each is filed under all that it depends
on, and only a case's latest is kept. A stage that has ended before with the very same inputs is forced, and redoes all.
"""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lowtide.formats import files

FOLDER = Path("build/cases")


def digest(settings: Any, paths: Iterable[Path]) -> str:
    found = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for path in sorted(paths):
        found.update(hashlib.sha256(path.read_bytes()).digest())
    return found.hexdigest()[:24]


class Finished:
    """For one stage and model. `run` names all inputs of the stage."""

    def __init__(self, stage: str, model: str, run: str) -> None:
        self._folder = FOLDER / stage / model
        self._ended = self._folder / f"{run}.ended"
        if self._ended.exists():
            shutil.rmtree(self._folder)
        for earlier in self._folder.glob("*.ended"):
            earlier.unlink()

    def restore(self, case: str, key: str, folder: Path) -> Any:
        """Copy the case's files to the folder, and return its record; None if it is not known under this key."""
        if not (record := self._folder / case / key).exists():
            return None
        shutil.copytree(record.with_name("files"), folder, dirs_exist_ok=True)
        return files.read_json(record)

    def keep(self, case: str, key: str, record: Any, paths: Iterable[Path]) -> None:
        shutil.rmtree(own := self._folder / case, ignore_errors=True)
        (own / "files").mkdir(parents=True)
        for path in paths:
            shutil.copyfile(path, own / "files" / path.name)
        files.write_text(own / key, json.dumps(record))

    def end(self) -> None:
        files.write_text(self._ended, "")
