"""Runs the pipeline with other settings in a copy under build/: `python -m stages.scratch [OVERRIDE...]`.

Only results/ changes here, so params.yaml and dvc.lock keep their meaning however the run ends. It needs no git, and
shares DVC's cache, so a later `dvc repro` reuses whatever had the same settings.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from stages.common import refusing
from stages.compose import ROOT, compose
from stages.inputs import ATTEMPTS
from stages.schema import PARAMS


def copy_project(folder: Path) -> None:
    """Make `folder` a DVC project with this one's code and configuration, keeping its artifacts."""
    attempts = (folder / ATTEMPTS).read_bytes() if (folder / ATTEMPTS).exists() else None
    for name in ("conf", "src", "stages"):
        shutil.rmtree(folder / name, ignore_errors=True)
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    if attempts:
        (folder / ATTEMPTS).write_bytes(attempts)
    (folder / ".dvc").mkdir(exist_ok=True)
    for name in ("dvc.yaml", ".dvcignore", ".dvc/config"):
        shutil.copy(ROOT / name, folder / name)


def main(overrides: list[str]) -> int:
    folder = ROOT / "build" / "scratch"
    copy_project(folder)
    (folder / ".dvc/config.local").write_text("[core]\nno_scm = true\n[cache]\ndir = ../../../.dvc/cache\n")
    compose(folder / PARAMS, overrides)
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ.get("PATH", "")))
    (folder / "results/report.html").unlink(missing_ok=True)
    done = subprocess.run([sys.executable, "-m", "dvc", "repro"], cwd=folder, env=os.environ | {"PATH": path})
    if (folder / "results/report.html").exists():
        shutil.copytree(folder / "results", ROOT / "results", dirs_exist_ok=True)
        print(f"The report is {ROOT / 'results/report.html'}")
    return done.returncode


if __name__ == "__main__":
    with refusing():
        sys.exit(main(sys.argv[1:]))
