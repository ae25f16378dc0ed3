"""Runs a function in a child process: one that may crash, hang or run out of memory, or whose memory is measured.

The child and all that it has started end when the caller does, even if the caller is killed.
"""

import gc
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn, Self

_LONGEST_POLL_S = 1e6


@dataclass
class NoAnswer(Exception):
    code: int | None
    """The child's exit status, or minus the signal that ended it. None if it ran out of time."""
    last_words: str = ""

    def __str__(self) -> str:
        if self.code is None:
            return "its process ran out of time"
        if self.code == -signal.SIGKILL:
            return "its process was killed by SIGKILL, which the system sends when it runs out of memory"
        how = f"was killed by signal {-self.code} ({signal.strsignal(-self.code)})" if self.code < 0 else ""
        how = how or f"ended with status {self.code}"
        return f"its process {how}" + f": {self.last_words}" * bool(self.last_words)


class Child:
    """A process that calls `work` once for each `ask`. An exception there ends it.

    With no `environment` it is a fork. That takes milliseconds and `work` may be a closure, but the caller's other
    threads, such as torch's, are missing in it. With one, it is a fresh Python, and `work` is pickled.

    Its output goes to the first of the temporary `folders`, if there are any. It removes them if the caller is killed.
    """

    def __init__(
        self, work: Callable[..., Any], folders: Sequence[Path] = (), environment: Mapping[str, str] | None = None
    ) -> None:
        self._log = folders[0] / "log" if folders else None
        self._code: int | None = None
        self._fresh = None
        self._connection, theirs = Pipe()
        with theirs:
            if environment is None:
                self._pid = self._fork(theirs, work, folders)
            else:
                pickled = pickle.dumps(work)
                self._fresh = _start_python(theirs, folders, environment, self._log)
                self._pid = self._fresh.pid
        if self._fresh:
            with suppress(ConnectionError):
                self._connection.send_bytes(pickled)

    def _fork(self, theirs: Connection, work: Callable[..., Any], folders: Sequence[Path]) -> int:
        _flush()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if pid := os.fork():
                return pid
        try:
            os.setsid()
            self._connection.close()
            gc.freeze()  # a collection would copy every page that holds one of the parent's objects
            if self._log:
                os.dup2(log := os.open(self._log, os.O_WRONLY | os.O_CREAT), 1)
                os.dup2(log, 2)
            _serve(theirs, work, folders)
        finally:
            os._exit(1)  # never back into the caller's stack

    def ask(self, *arguments: object) -> Self:
        with suppress(ConnectionError):  # `answer` says why it ended
            self._connection.send(arguments)
        return self

    def answer(self, timeout_s: float | None = None) -> Any:
        """What `work` returned. Otherwise the child is ended, and this raises `NoAnswer`."""
        in_time = self._connection.poll(timeout_s and min(timeout_s, _LONGEST_POLL_S))
        if in_time:
            with suppress(EOFError, OSError):
                return self._connection.recv()
        self.close()
        lines = self._log.read_text(errors="replace").strip().splitlines() if self._log and self._log.exists() else []
        raise NoAnswer(self._code if in_time else None, "".join(lines[-1:])[:300])

    def fileno(self) -> int:
        """It is readable once `answer` need not wait."""
        return self._connection.fileno()

    def close(self) -> None:
        if self._code is None:
            for kill in (os.killpg, os.kill):  # its group holds any compiler or solver that it started
                with suppress(ProcessLookupError, PermissionError):
                    kill(self._pid, signal.SIGKILL)
            self._code = self._fresh.wait() if self._fresh else os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _start_python(
    theirs: Connection, folders: Sequence[Path], environment: Mapping[str, str], log: Path | None
) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *map(str, folders)]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(str(Path(e).absolute()) for e in sys.path), **environment}
    with log.open("wb") if log else nullcontext() as output:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()], start_new_session=True, **streams)


def _serve(connection: Connection, work: Callable[..., Any] | None, folders: Sequence[Path]) -> NoReturn:
    """The child's whole life. With no `work`, that is the first message."""
    messages = SimpleQueue[bytes]()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                messages.put(connection.recv_bytes())
        for abandoned in folders:
            shutil.rmtree(abandoned, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=listen, daemon=True).start()
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)  # or a child of this one would hide its end from the caller
    with suppress(OSError):  # if memory runs out, Linux should end this process and none of the user's others
        Path("/proc/self/oom_score_adj").write_text("1000")
    status = 1
    try:
        work = work or pickle.loads(messages.get())
        while True:
            answer = work(*pickle.loads(messages.get()))
            _flush()
            connection.send(answer)
    except SystemExit as leaving:
        if isinstance(leaving.code, int):
            status = leaving.code
        elif leaving.code:
            print(leaving.code, file=sys.stderr)
    except BaseException:  # noqa: BLE001 - its last line is the cause that the caller gives
        traceback.print_exc()
    finally:
        _flush()
        os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), None, [Path(each) for each in sys.argv[2:]])
