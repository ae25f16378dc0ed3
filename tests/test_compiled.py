import os
import resource
import subprocess
import sys

from numba.core import caching, registry

from lowtide import compiled


def test_the_solvers_clock_stands_still_while_a_kernel_is_loaded(monkeypatch):
    monkeypatch.setattr(caching.FunctionCache, "_load_overload", lambda *_: (compiled.clock_s(), compiled.clock_s()))
    first_s, second_s = object.__new__(compiled._Cache).load_overload(None, registry.cpu_target.target_context)
    assert first_s == second_s <= compiled.clock_s()


KERNEL = """
import sys
import numpy as np
from lowtide.compiled import kernel

@kernel
def total(values):
    return (values[::2] + np.zeros(3, np.int64)).sum()

print(total(np.arange(5)), sum(total.stats.cache_hits.values()))
if "--caller" in sys.argv:
    print("numba.np.polynomial" in sys.modules)

    @kernel
    def twice(values):
        return 2 * total(values)

    print(twice(np.arange(5)))
"""


def run_kernel(folder, before=None, flags=(), **variables):
    (folder / "own.py").write_text(KERNEL)
    environment = os.environ | {"LOWTIDE_CACHE": str(folder / "cache")} | variables
    command = [sys.executable, folder / "own.py", *flags]
    done = subprocess.run(command, env=environment, capture_output=True, preexec_fn=before)
    return done.stdout.split() or done.stderr


def test_a_damaged_kernel_is_compiled_again_and_stored_afresh_whatever_numbas_switches(tmp_path):
    assert run_kernel(tmp_path, NUMBA_DISABLE_JIT="1") == [b"6", b"0"]
    for suffix, size_bytes in (("nbi", 0), ("nbc", 100)):
        os.truncate(next(tmp_path.rglob(f"*.{suffix}")), size_bytes)
        assert run_kernel(tmp_path) == [b"6", b"0"]
    assert run_kernel(tmp_path) == [b"6", b"1"]


def test_a_full_disk_costs_only_the_cache(tmp_path):
    assert run_kernel(tmp_path, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))) == [b"6", b"0"]


def test_a_stored_kernel_loads_without_numbas_compiler_and_can_still_be_compiled_into_a_caller(tmp_path):
    assert run_kernel(tmp_path) == [b"6", b"0"]
    assert run_kernel(tmp_path, flags=["--caller"]) == [b"6", b"1", b"False", b"12"]
