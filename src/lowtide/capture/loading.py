"""Builds and loads the compiled tracker, or falls back to the one in Python."""

import threading
import warnings
from functools import cache
from pathlib import Path

import torch

from lowtide import private
from lowtide.capture.tracker import NO_DATA, UNWRITTEN, Status, Tracker
from lowtide.core.errors import CaptureError
from lowtide.core.extras import compiler_command
from lowtide.device.compiler import compiled

_LOADING = threading.Lock()
_SOURCE = Path(__file__).with_name("tracker.cpp")


def new_tracker() -> Tracker:
    tracker = Tracker()
    if _has_compiled_tracker():
        native = torch.classes.lowtide_native.Tracker(NO_DATA, UNWRITTEN)
        methods = {name: getattr(native, name) for name in vars(Tracker) if not name.startswith("_")}
        status = methods["status"]
        vars(tracker).update(methods, is_compiled=True, status=lambda tensor: Status(*status(tensor)))
    return tracker


def _has_compiled_tracker() -> bool:
    with _LOADING:
        return _load_compiled_tracker()


@cache
def _load_compiled_tracker() -> bool:
    try:
        torch.classes.load_library(str(compiled(_SOURCE, "tracker", "c10", "torch_cpu")))
    except OSError as error:
        cause, way_out = str(error), f" To get a C++ compiler, run `{compiler_command()}`, or set CXX."
    else:
        if torch.ops.lowtide_native.take_key():
            return True
        cause, way_out = "another library has taken PyTorch's dispatch key `Fake`", ""
    if not private.CAN_SWAP_DATA:
        raise CaptureError(f"{cause}, and PyTorch {torch.__version__} gives no other way to follow a step.{way_out}")
    warnings.warn(
        f"lowtide follows steps in Python ({cause}), which costs more time for each operator.{way_out}", stacklevel=2
    )
    return False
