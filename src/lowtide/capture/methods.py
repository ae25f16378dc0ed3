"""Stands in for the tensor methods that reach data without dispatching, where the recorder would not see them.

Only the recording thread is affected, and only while the step's own code runs.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from lowtide.capture import private
from lowtide.capture.builder import Unsupported
from lowtide.capture.frames import MASKING
from lowtide.capture.recorder import Recorder
from lowtide.capture.scalars import WAY_OUT, Deferred

StandIn = tuple[Any, str, Any]
"""An owner, the name of its attribute, and what to put there."""


@contextmanager
def replaced(stand_ins: Sequence[StandIn]) -> Iterator[None]:
    own = [vars(owner).get(name) for owner, name, _ in stand_ins]
    try:
        for owner, name, stand_in in stand_ins:
            setattr(owner, name, stand_in)
        yield
    finally:
        for (owner, name, _), method in zip(stand_ins, own, strict=True):
            delattr(owner, name) if method is None else setattr(owner, name, method)


def guarding_data(recorder: Recorder) -> AbstractContextManager[None]:
    stand_ins: list[StandIn] = [(torch.Tensor, "data", _data(recorder))]
    stand_ins.append((private.FakeTensor, "__format__", _reader(recorder, "__format__", torch.Tensor.__format__)))
    if is_tracing := getattr(sys.modules.get(MASKING), "is_tracing", None):
        stand_ins.append((sys.modules[MASKING], "is_tracing", _is_tracing(recorder, is_tracing)))
    for name in ("item", "tolist", "numpy"):
        owners = (torch.Tensor, private.FakeTensor) if name in vars(private.FakeTensor) else (torch.Tensor,)
        stand_ins += [(owner, name, _reader(recorder, name, getattr(owner, name))) for owner in owners]
    return replaced(stand_ins)


def _reader(recorder: Recorder, name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if recorder not in private.active_modes():
            return real(tensor, *args, **kwargs)
        with recorder.aside(), private.unrecorded():
            view = recorder.builder.view(tensor)
            if (known := recorder.constants.evaluate(view)) is not None:
                return getattr(known, name)(*args, **kwargs)
            if name not in ("item", "tolist"):
                reader = "NumPy" if name == "numpy" else "Text"
                raise Unsupported(f"{reader} needs a tensor's value here, and a plan cannot replay that. {WAY_OUT}")
            kind = type(torch.zeros((), dtype=tensor.dtype).item()) if name == "item" else None
            return Deferred(getattr(private.TensorBase, name), (view,), recorder.refuse, kind)

    return read


def _is_tracing(recorder: Recorder, real: Callable[..., bool]) -> Callable[..., bool]:
    """Hugging Face drops a mask that masks nothing, unless it is traced, and attention then gives other bits.

    So wherever the mask can be worked out from the inputs, it is told to look, as it does in eager.
    """

    def is_tracing(tensor: torch.Tensor | None = None) -> bool:
        if recorder in private.active_modes() and tensor is not None:
            with recorder.aside(), private.unrecorded():
                if recorder.constants.recipe(recorder.builder.view(tensor), from_inputs=True):
                    return False
        return real(tensor)

    return is_tracing


def _data(recorder: Recorder) -> property:
    real: Any = torch.Tensor.data

    def assign(tensor: torch.Tensor, other: torch.Tensor) -> None:
        if recorder in private.active_modes() and not recorder.builder.knows(tensor):
            with recorder.aside():
                if recorder.builder.view(tensor) == recorder.builder.view(other):  # as in `p.data -= x`
                    return
            recorder.refuse("the step assigns to a tensor's .data. Write into it instead, with .data.copy_(...)")
        real.__set__(tensor, other)

    return property(real.__get__, assign)
