"""Compiles hot loops with numba, and caches them by the content of their source.

Numba's own cache is keyed by a file's path and age, so every clone and every queued experiment would compile
again. A kernel may call only kernels and constants from files of its own folder that define kernels: those files
are the key.
"""

import hashlib
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite.binding import parse_bitcode
from numba.core import caching, event
from numba.core.runtime import rtsys
from numba.extending import register_jitable

from lowtide.core.progress import working
from lowtide.formats.files import cache_folder

F = TypeVar("F", bound=Callable[..., Any])
_CACHED: list[Any] = []
as_int = cast(Callable[[Any], int], np.int64)
"""In a kernel, so that a list holds one type, and a subkernel is compiled for one."""


class _CompileTimer(event.Listener):
    """Adds up the time spent compiling kernels or loading them, which no solver's deadline should pay for."""

    def __init__(self) -> None:
        self.depth = 0
        self.started_s = self.total_s = 0.0
        self._jit = ExitStack()

    def on_start(self, _: object) -> None:
        if not self.depth:
            self.started_s = time.monotonic()
            self._jit.enter_context(_jit_enabled())  # numba compiles parts of its own library on the way
        self.depth += 1

    def on_end(self, _: object) -> None:
        self.depth -= 1
        if not self.depth:
            self.total_s += time.monotonic() - self.started_s
            self._jit.close()


class _CompileNotice(event.Listener):
    def __init__(self) -> None:
        self._tasks = threading.local()

    def on_start(self, started: Any) -> None:
        vars(self._tasks).setdefault("open", []).append(stack := ExitStack())
        if started.data["dispatcher"].__module__.startswith("lowtide."):
            stack.enter_context(working("compiling the solvers, once for this machine"))

    def on_end(self, _: object) -> None:
        self._tasks.open.pop().close()


_TIMER = _CompileTimer()
event.register("numba:compile", _TIMER)
event.register("numba:compile", _CompileNotice())


def clock_s() -> float:
    """Monotonic seconds, less the time spent compiling kernels or loading them from the cache."""
    return (_TIMER.started_s if _TIMER.depth else time.monotonic()) - _TIMER.total_s


@cache
def _folder_digest(folder: Path) -> str:
    sources = (path.read_bytes() for path in sorted(folder.glob("*.py")))
    kernels = [source for source in sources if b"\n@kernel" in source or b"\n@subkernel" in source]
    return hashlib.sha256(b"".join([Path(__file__).read_bytes(), *kernels])).hexdigest()[:16]


class _Locator(caching._CacheLocator):
    def __init__(self, function: Any, file: str) -> None:
        self._py_file, self._line = file, function.__code__.co_firstlineno
        self._folder = Path(file).parent

    def get_cache_path(self) -> str:
        return str(cache_folder("kernels") / f"{self._folder.name}-{self.get_source_stamp()}")

    def get_source_stamp(self) -> str:
        return _folder_digest(self._folder)

    def get_disambiguator(self) -> str:
        return str(self._line)

    @classmethod
    def from_function(cls, function: Any, file: str) -> "_Locator | None":
        locator = cls(function, file)
        try:
            locator.ensure_cache_path()
        except OSError:
            return None
        return locator


class _CacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)

    def rebuild(self, *args: Any) -> Any:
        """Most of a loaded kernel's memory is its LLVM module, needed only to compile a caller. Keep it packed."""
        loaded = super().rebuild(*args)
        library = loaded.library
        library._get_module_for_linking = partial(parse_bitcode, library._shared_module.as_bitcode())
        library._shared_module = None
        return loaded


class _Cache(caching.FunctionCache):
    _impl_class = _CacheImpl

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba's own would first import its whole compiler and SciPy's BLAS. Compiled code needs only the runtime."""
        _TIMER.on_start(None)
        try:
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # noqa: BLE001  (a damaged pickle may raise anything)
            with suppress(OSError):
                self.flush()  # so that what is compiled next replaces it
            return None
        finally:
            _TIMER.on_end(None)

    def save_overload(self, *args: Any) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError):  # a full disk, or a damaged index that must stay
            super().save_overload(*args)


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """`NUMBA_DISABLE_JIT` is for debugging one's own code. The solvers rely on numba's integers and records."""
    disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = disabled


def _compiled(function: F, **options: bool) -> F:
    with _jit_enabled():
        compiled = numba.njit(function, nogil=True, error_model="numpy")
    compiled.targetoptions.update(options)
    if _Locator.from_function(function, function.__code__.co_filename):
        compiled._cache = _Cache(function)
        _CACHED.append(compiled)
    return cast(F, compiled)


def kernel(function: F) -> F:
    """Compile on first use, without the GIL. With no writable cache folder, each process compiles its own."""
    return _compiled(function)


def are_cached(*packages: str) -> bool:
    """Whether no kernel of these packages needs compiling here, or could be kept if it were. None is loaded."""
    with suppress(Exception):  # a damaged pickle may raise anything
        own = (each for each in _CACHED if each.__module__.startswith(packages))
        return all(each.signatures or each._cache._cache_file._load_index() for each in own)
    return False


def subkernel(function: F) -> F:
    """A function that only kernels call, and that may allocate. It is compiled and cached as part of its caller."""
    return cast(F, register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function))


def kernel_entry(function: F) -> F:
    """A kernel that allocates nothing, and so need not count references to its arrays at each call."""
    return _compiled(function, _nrt=False, no_cfunc_wrapper=True)


def kernel_part(function: F) -> F:
    """The same, for a kernel that only kernels call. With no Python wrapper it compiles in half the time."""
    return _compiled(function, _nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True)


def kernel_inline(function: F) -> F:
    """A part so small that passing its arrays would cost more than its work."""
    return _compiled(function, _nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True, forceinline=True)
