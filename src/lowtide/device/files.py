"""The CPU's homes: parts of one file that has no name, so it is gone however the process ends.

Tensors lie in a shared mapping of it. Transfers use `pread` and `pwrite`, which see the same pages without making them
resident in this process. Each part's disk space is taken when it is made, so a full disk cannot fault a kernel.
"""

import ctypes
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from lowtide import private
from lowtide.device.interface import Home, Wait

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype, _LIBC.mmap.argtypes = ctypes.c_ssize_t, (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_long] * 4)
_LIBC.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_LIBC.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_READ_WRITE, _MAP_FIXED = mmap.PROT_READ | mmap.PROT_WRITE, 0x10
WAY_OUT = "Free some space there, or name another folder in LOWTIDE_SPILL_DIR"


def spill_folder() -> str:
    """`LOWTIDE_SPILL_DIR`, or else the usual temporary folder, unless that is itself in memory."""
    if chosen := os.environ.get("LOWTIDE_SPILL_DIR"):
        return chosen
    with suppress(OSError):
        if f" {tempfile.gettempdir()} tmpfs " in Path("/proc/mounts").read_text() and os.access("/var/tmp", os.W_OK):
            return "/var/tmp"
    return tempfile.gettempdir()


@contextmanager
def naming_the_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        way_out = WAY_OUT if Path(spill_folder()).is_dir() else "Name a folder that exists in LOWTIDE_SPILL_DIR"
        raise OSError(error.errno, f"cannot spill to {spill_folder()}: {error.strerror}. {way_out}") from None


class _File:
    def __init__(self, folder: str) -> None:
        self._file = tempfile.TemporaryFile(prefix="lowtide-", dir=folder)  # noqa: SIM115
        self.descriptor, self.end = self._file.fileno(), 0
        weakref.finalize(self, self._file.close).atexit = False


_files = weakref.WeakValueDictionary[str, _File]()
_homes = weakref.WeakSet["FileHome"]()


class FileHome(Home):
    def __init__(self, size_bytes: int) -> None:
        self.size_bytes, self._span_bytes = size_bytes, -(-max(1, size_bytes) // mmap.PAGESIZE) * mmap.PAGESIZE
        with naming_the_folder():
            self._file = file = _files.get(folder := spill_folder()) or _files.setdefault(folder, _File(folder))
            self._start, file.end = file.end, file.end + self._span_bytes
            self.address = self._mapped(0, mmap.MAP_SHARED)
            weakref.finalize(self, _unmap, self.address, self._span_bytes, os.getpid()).atexit = False
            os.posix_fallocate(file.descriptor, self._start, self._span_bytes)
        _homes.add(self)

    def _mapped(self, address: int, flags: int) -> int:
        found = _LIBC.mmap(address, self._span_bytes, _READ_WRITE, flags, self._file.descriptor, self._start)
        if found == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return found

    def lend(self, on_return: Callable[[], None]) -> torch.Tensor:
        pages = (ctypes.c_char * self.size_bytes).from_address(self.address)
        weakref.finalize(pages, on_return).atexit = False
        return torch.frombuffer(pages, dtype=torch.uint8)

    def drop_pages(self) -> None:
        _LIBC.madvise(self.address, self._span_bytes, mmap.MADV_DONTNEED)

    def transfer(self, start: int, storage: torch.UntypedStorage, outward: bool) -> Wait:
        # Through ctypes, since a NumPy view would make the storage unresizable for good.
        data = memoryview((ctypes.c_char * storage.nbytes()).from_address(private.data_address(storage))).cast("B")
        return _thread(outward).submit(self._copy, self._start + start, data, outward).result

    def _copy(self, start: int, data: memoryview, outward: bool) -> None:
        done = 0
        while done < len(data):
            with naming_the_folder():
                count = (os.pwritev if outward else os.preadv)(self._file.descriptor, [data[done:]], start + done)
            if not count:
                raise OSError("the spill file was cut short")
            done += count


def _unmap(address: int, size_bytes: int, owner: int) -> None:
    if os.getpid() == owner:  # the disk gets its space back
        _LIBC.madvise(address, size_bytes, mmap.MADV_REMOVE)
    _LIBC.munmap(address, size_bytes)


@cache
def _thread(outward: bool) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, f"lowtide-{'spills' if outward else 'fetches'}")


def drop_file_pages(storage: torch.UntypedStorage) -> None:
    """For one that is mapped from a checkpoint, and that nobody will read again. The mapping may serve others still."""
    start = -(-private.data_address(storage) // mmap.PAGESIZE) * mmap.PAGESIZE
    size_bytes = (private.data_address(storage) + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    _LIBC.madvise(start, max(0, size_bytes), mmap.MADV_DONTNEED)


def _leave_to_the_parent() -> None:
    """What a forked child writes stays its own, as it would in ordinary memory."""
    for home in _homes:
        with suppress(OSError):
            home._mapped(home.address, mmap.MAP_PRIVATE | _MAP_FIXED)
    _homes.clear()
    _files.clear()
    _thread.cache_clear()


os.register_at_fork(after_in_child=_leave_to_the_parent)
