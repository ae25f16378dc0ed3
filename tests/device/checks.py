"""What must hold on a GPU. It needs no pytest: `python -m tests.device.checks DEVICE [WORD ...]` prints a line a check.

A word picks the checks that have it in their name, and `2/6` picks every sixth.
The checks take the device's name, so that they can themselves be tried on the CPU.
"""

import os
import sys
import traceback
from contextlib import contextmanager

import torch

from tests.device import checks_of_steps, checks_of_the_card

CHECKS = {
    name: function
    for module in (checks_of_steps, checks_of_the_card)
    for name, function in vars(module).items()
    if getattr(function, "__module__", None) == module.__name__ and not name.startswith("_")
}


@contextmanager
def deterministic():
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def main(device, *words):
    failures = 0
    for at, (name, function) in enumerate(CHECKS.items()):
        shares = {f"{at % count}/{count}" for count in range(1, 17)}
        if words and not any(word in name or word in shares for word in words):
            continue
        try:
            with deterministic():
                function(device)
            print(f"PASS {name}", flush=True)
        except Exception:  # noqa: BLE001  (each check reports for itself)
            failures += 1
            print(f"FAIL {name}\n{traceback.format_exc()}", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
