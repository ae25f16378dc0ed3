"""Runs one method in a fresh process with cold caches. However that process ends, the answer is a row."""

import json
import pickle
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from lowtide.analysis.compare.records import Job, Row
from lowtide.child import Child, NoAnswer
from lowtide.core.errors import InputError
from lowtide.formats import files

_BUILT_ONCE = ("kernels", "allocator", "tracker")
"""The parts of lowtide's cache that belong to the installation, and not to a model."""


def run_job(job: Job) -> tuple[Row, str]:
    """The row, and the hardware if the process got far enough to tell. A model that cannot be built is an error."""
    with tempfile.TemporaryDirectory(prefix="lowtide-", ignore_cleanup_errors=True) as name:
        folder, timeout_s = Path(name), job.settings.method_timeout_s
        environment = _environment(folder) | dict(job.method.environment)
        try:
            child = Child(partial(_work, job), (folder, Path(job.reference)), environment)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(
                f"the model's options cannot be sent to another process ({error}); use a factory"
            ) from None
        with child:
            try:
                found = json.loads(child.ask().answer(timeout_s))
            except NoAnswer as failure:
                found = _failure(failure, timeout_s)
    if "refusal" in found:
        raise InputError(found["refusal"])
    hardware = found.pop("hardware", "")
    return Row(job.method.kind, job.method.label, **found), hardware


def _work(job: Job) -> str:
    from lowtide.analysis.compare.worker import answer  # which imports torch

    return json.dumps(answer(job))


def _environment(folder: Path) -> dict[str, str]:
    cache = folder / "cache"
    cache.mkdir()
    for purpose in _BUILT_ONCE:
        with suppress(OSError):  # with no writable cache, the worker compiles its own
            files.cache_folder(purpose).mkdir(parents=True, exist_ok=True)
            (cache / purpose).symlink_to(files.cache_folder(purpose).resolve())
    return {
        "LOWTIDE_CACHE": str(cache),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


def _failure(failure: NoAnswer, timeout_s: float) -> dict[str, str]:
    if failure.code is None:
        return {"status": "timed out", "cause": f"it ran past the method timeout of {timeout_s:g} s"}
    return {"status": "killed" if failure.code < 0 else "failed", "cause": str(failure)}
