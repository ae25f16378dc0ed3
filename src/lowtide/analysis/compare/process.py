"""Runs one method in a fresh process with cold caches. However that process ends, the answer is a row."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lowtide.analysis.compare.records import CompareSettings, Method, Row
from lowtide.core.errors import InputError
from lowtide.formats import files
from lowtide.zoo.spec import Case, ModelSpec

_BUILT_ONCE = ("kernels", "allocator")
"""The parts of lowtide's cache that belong to the installation, and not to a model."""


@dataclass(frozen=True)
class Job:
    spec: ModelSpec
    case: Case
    method: Method
    settings: CompareSettings
    reference: str
    """The folder of eager's results and final state."""
    leads: bool
    """Whether it writes those, or is held against them."""
    snapshot: str | None
    """A path, less its suffix."""


def run_job(job: Job) -> tuple[Row, str]:
    """The row, and the hardware if the process got far enough to tell. A model that cannot be built is an error."""
    try:
        message = pickle.dumps(job)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(f"the model's options cannot be sent to another process ({error}); use a factory") from None
    with tempfile.TemporaryDirectory(prefix="lowtide-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "job").write_bytes(message)
        code = _run(folder, _environment(folder) | dict(job.method.environment), job.settings.method_timeout_s)
        answer = folder / "answer.json"
        found = files.read_json(answer) if answer.exists() else _ending(code, folder / "log", job.settings)
    if "refusal" in found:
        raise InputError(found["refusal"])
    hardware = found.pop("hardware", "")
    return Row(job.method.kind, job.method.label, **found), hardware


def _run(folder: Path, environment: dict[str, str], timeout_s: float) -> int | None:
    """The exit code; None after the timeout. The worker ends by itself if its input closes, as when we are killed."""
    command = [sys.executable, "-P", "-m", "lowtide.analysis.compare.worker", str(folder)]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
        ) as worker,
    ):
        try:
            return worker.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)  # its group holds any compiler that it started


def _environment(folder: Path) -> dict[str, str]:
    cache = folder / "cache"
    cache.mkdir()
    for purpose in _BUILT_ONCE:
        with suppress(OSError):  # with no writable cache, the worker compiles its own
            files.cache_folder(purpose).mkdir(parents=True, exist_ok=True)
            (cache / purpose).symlink_to(files.cache_folder(purpose).resolve())
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "LOWTIDE_CACHE": str(cache),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


def _ending(code: int | None, log: Path, settings: CompareSettings) -> dict[str, str]:
    """Why there is no answer."""
    if code is None:
        return {"status": "timed out", "cause": f"it ran past the method timeout of {settings.method_timeout_s:g} s"}
    if code == -signal.SIGKILL:
        return {"status": "killed", "cause": "by SIGKILL, which the system sends when it runs out of memory"}
    last_words = "".join(f": {line[:300]}" for line in log.read_text(errors="replace").strip().splitlines()[-1:])
    if code < 0:
        return {"status": "killed", "cause": f"by signal {-code} ({signal.strsignal(-code)}){last_words}"}
    return {"status": "failed", "cause": f"its process ended with status {code}{last_words}"}
