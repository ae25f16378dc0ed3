"""Compiles one of lowtide's C++ files against the installed PyTorch, once for each machine."""

import atexit
import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from lowtide.core.errors import InputError
from lowtide.core.progress import working
from lowtide.formats.files import cache_folder, write_bytes


def compiled(source: Path, purpose: str, *libraries: str) -> Path:
    """The shared library, which is known to load; or `OSError`."""
    home = Path(torch.__file__).parent
    text = b"".join(path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h"))))
    key = hashlib.sha256(text + torch.__version__.encode()).hexdigest()[:16]
    folder = cache_folder(purpose)
    with suppress(OSError):
        for built in folder.glob(f"{key}-*.so"):
            with suppress(OSError):  # loading a library that is cut off would end the process with SIGBUS
                if built.name == _name(key, built):
                    ctypes.CDLL(str(built))
                    return built
    compiler = shlex.split(os.environ.get("CXX") or next(filter(shutil.which, ("c++", "g++", "clang++")), "c++"))
    fresh = Path(tempfile.mkdtemp(), f"{key}.so")
    atexit.register(shutil.rmtree, fresh.parent, ignore_errors=True)
    flags = ["-O2", "-ftree-vectorize", "-std=c++20", "-shared", "-fPIC", f"-I{home / 'include'}", f"-L{home / 'lib'}"]
    links = [f"-l{library}" for library in libraries]
    with working(f"compiling {source.name}, once for this machine"):
        done = subprocess.run([*compiler, *flags, source, *links, "-o", fresh], capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"the compiler failed: {done.stderr.strip()[-300:]}")
    with suppress(InputError):  # with no writable cache, each process compiles its own
        write_bytes(folder / _name(key, fresh), fresh.read_bytes())
    return fresh


def _name(key: str, library: Path) -> str:
    """It ends in a digest of the content, which shows any damage."""
    return f"{key}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"
