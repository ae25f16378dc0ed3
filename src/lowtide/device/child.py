"""Runs a function in a fresh Python process, for a measurement that earlier work must not disturb.

The child and all that it has started end when the caller does, even if the caller is killed.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Ending(NamedTuple):
    code: int | None
    """Its exit status, or minus the signal that ended it. None if it ran out of time."""
    last_words: str

    def __str__(self) -> str:
        if self.code is None:
            return "its process ran out of time"
        if self.code == -signal.SIGKILL:
            return "its process was killed by SIGKILL, which the system sends when it runs out of memory"
        how = f"was killed by signal {-self.code} ({signal.strsignal(-self.code)})" if self.code < 0 else ""
        how = how or f"ended with status {self.code}"
        return f"its process {how}" + f": {self.last_words}" * bool(self.last_words)


def run_fresh(
    work: Callable[[], object],
    folders: Sequence[Path],
    environment: Mapping[str, str],
    timeout_s: float | None = None,
) -> Ending:
    """`work` is pickled, and leaves its answers in files. The first of the temporary `folders` gets its log.

    If the caller is killed, the child removes them.
    """
    job, log = folders[0] / "job", folders[0] / "log"
    job.write_bytes(pickle.dumps(work))
    command = [sys.executable, "-P", "-m", __name__, *map(str, folders)]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(str(Path(e).absolute()) for e in sys.path), **environment}
    with (
        log.open("wb") as output,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=variables, start_new_session=True
        ) as child,
    ):
        try:
            code = child.wait(timeout_s)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)  # its group holds any compiler that it started
    return Ending(code, "".join(log.read_text(errors="replace").strip().splitlines()[-1:])[:300])


def _serve(folders: Sequence[Path]) -> None:
    def end_with_parent() -> None:
        os.read(0, 1)
        for abandoned in folders:
            shutil.rmtree(abandoned, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    with suppress(OSError):  # if memory runs out, Linux should end this process and none of the user's others
        Path("/proc/self/oom_score_adj").write_text("1000")
    pickle.loads((folders[0] / "job").read_bytes())()
    os._exit(0)  # tearing down the interpreter would only take time


if __name__ == "__main__":
    _serve([Path(each) for each in sys.argv[1:]])
