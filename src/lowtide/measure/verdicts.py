"""The results of trials, in memory and on disk, so that a size is tried once on each machine.

A verdict holds only for the very libraries, processor and settings that gave it. On disk it is an empty file, whose
name says all. A folder that cannot be used is done without.
"""

import hashlib
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from lowtide.formats.files import cache_folder

MAX_VERDICTS = 20_000
_SETTINGS = re.compile(r"(MKL|ONEDNN|DNNL|MKLDNN|OMP|OPENBLAS|ATEN|TORCH|PYTORCH|CUBLAS\w*|CUDNN|NVIDIA|DISABLE)_")
_LIBRARIES = re.compile(r"/\S*/lib(?:torch_cpu|torch_cuda|cublas|cublasLt|cuda|mkl\w*|openblas\w*)\.so\S*")
_ENDINGS = {True: "same", False: "other"}
_known: dict[int, bool] = {}


def find(question: str, lasts: bool) -> bool | None:
    """One that does not last holds for this process alone."""
    if (found := _known.get(hash(question))) is None and lasts:
        with suppress(OSError):
            stored = [verdict for verdict in _ENDINGS if _path(question, verdict).exists()]
            return _remembered(question, all(stored)) if stored else None
    return found


def keep(question: str, verdict: bool, lasts: bool) -> None:
    _remembered(question, verdict)
    with suppress(OSError):
        if lasts:
            _make_room(folder())
            _path(question, verdict).touch()


def folder() -> Path:
    return cache_folder("trials")


def _remembered(question: str, verdict: bool) -> bool:
    if len(_known) > MAX_VERDICTS:
        _known.clear()
    return _known.setdefault(hash(question), verdict)


def _path(question: str, verdict: bool) -> Path:
    settings = sorted(pair for pair in os.environ.items() if _SETTINGS.match(pair[0]))
    name = hashlib.sha256(repr((question, settings, _machine())).encode()).hexdigest()[:32]
    return folder() / f"{name}.{_ENDINGS[verdict]}"


@cache
def _machine() -> object:
    """Virtual machines of one name differ in their instructions and caches, and a library may be replaced alone."""
    processor = re.findall(
        r"^(?:flags|Features|cache size|model|stepping)\s*:.*", Path("/proc/cpuinfo").read_text(), re.M
    )
    libraries = set(map(Path, _LIBRARIES.findall(Path("/proc/self/maps").read_text(errors="replace"))))
    code = Path(__file__).with_name("trials.py").read_bytes()
    return (
        sorted(set(processor)),
        sorted((each.name, each.stat().st_size) for each in libraries),
        hashlib.sha256(code).digest(),
    )


@cache
def _make_room(place: Path) -> None:
    """Once in each process."""
    place.mkdir(parents=True, exist_ok=True)
    if len(stored := list(place.iterdir())) > MAX_VERDICTS:
        for path in sorted(stored, key=lambda each: each.stat().st_mtime)[: -MAX_VERDICTS // 2]:
            path.unlink()
