import os
import resource
import subprocess
import sys

from numba.core import caching

from lowtide.solve import compiled


def test_the_solvers_clock_stands_still_while_a_kernel_is_loaded(monkeypatch):
    monkeypatch.setattr(caching.FunctionCache, "load_overload", lambda *_: (compiled.clock_s(), compiled.clock_s()))
    first_s, second_s = object.__new__(compiled._Cache).load_overload(None, None)
    assert first_s == second_s <= compiled.clock_s()


KERNEL = """
import numpy as np
from lowtide.solve.compiled import kernel

@kernel
def total(values):
    return (values[::2] + np.zeros(3, np.int64)).sum()

print(total(np.arange(5)), sum(total.stats.cache_hits.values()))
"""


def run_kernel(folder, before=None, **variables):
    (folder / "own.py").write_text(KERNEL)
    environment = os.environ | {"LOWTIDE_CACHE": str(folder / "cache")} | variables
    done = subprocess.run([sys.executable, folder / "own.py"], env=environment, capture_output=True, preexec_fn=before)
    return done.stdout.split() or done.stderr


def test_a_damaged_kernel_is_compiled_again_and_stored_afresh_whatever_numbas_switches(tmp_path):
    assert run_kernel(tmp_path, NUMBA_DISABLE_JIT="1") == [b"6", b"0"]
    for suffix, size_bytes in (("nbi", 0), ("nbc", 100)):
        os.truncate(next(tmp_path.rglob(f"*.{suffix}")), size_bytes)
        assert run_kernel(tmp_path) == [b"6", b"0"]
    assert run_kernel(tmp_path) == [b"6", b"1"]


def test_a_full_disk_costs_only_the_cache(tmp_path):
    assert run_kernel(tmp_path, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))) == [b"6", b"0"]
