"""Reads the Python stack during a recording: whose code is running, and inside which module."""

import linecache
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from types import FrameType

import torch

_OWN = (str(Path(__file__).parent.parent), str(Path(torch.__file__).parent))
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


MASKING = "transformers.masking_utils"
_WAYS_OUT = {
    "torch.distributions.distribution": "give the distribution validate_args=False",
    "torch.optim.swa_utils": "call update_parameters outside the step",
    "torch.nn.utils.rnn": "use padded sequences instead of packed ones",
    "torch.nn.modules.batchnorm": "give the batch norm a momentum",
    "torch.nn.modules.transformer": "pass is_causal with a mask, and enable_nested_tensor=False",
    "torch.amp.grad_scaler": "call scaler.step and scaler.update outside the step",
}


@cache
def is_library(file: str) -> bool:
    return file.startswith((*_OWN, *_INSTALLED, "<frozen")) or "-packages/" in file


def _stack() -> Iterator[FrameType]:
    """The frames of the step, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not run_step.__code__:
        yield frame
        frame = frame.f_back


def run_step(function: object, args: tuple, kwargs: dict) -> object:
    """Calls the step. This frame marks where the user's stack begins."""
    return function(*args, **kwargs)  # type: ignore[operator]


def user_line(lines: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """The user's innermost line, and the library line that it led to, if that is outside PyTorch."""
    lines = ((frame, frame.f_lineno) for frame in _stack()) if lines is None else lines
    places = [(frame.f_code.co_filename, line) for frame, line in lines]
    outside = [(file, line) for file, line in places if not file.startswith(_OWN) and "contextlib" not in file]
    users = [place for place in outside if not is_library(place[0])] or outside
    if not users:
        return "{}:{}".format(*next((p for p in places if "/torch/nn/" in p[0]), ("the step", 1)))
    file, line = users[0]
    source = linecache.getline(file, line).strip()
    through = "" if users[0] == outside[0] else ", through {}:{}".format(*outside[0])
    return f"{file}:{line}" + (f" (`{source}`)" if source else "") + through


def is_running(module: str) -> bool:
    return any(frame.f_globals.get("__name__") == module for frame in _stack())


def way_out() -> str:
    """What to do when the refused line is in a part of PyTorch that the user cannot edit."""
    for frame in _stack():
        if not frame.f_code.co_filename.startswith(_OWN):
            break
        if advice := _WAYS_OUT.get(frame.f_globals.get("__name__", "")):
            return f" Here: {advice}."
    return ""


def calling_module(paths: Mapping[int, str]) -> str:
    for frame in _stack():
        if frame.f_code.co_name == "_call_impl" and (path := paths.get(id(frame.f_locals.get("self")))) is not None:
            return path
    return ""
