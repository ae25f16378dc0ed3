"""The global switches that change a kernel's bits or its workspace.

A kernel runs later than the step issues it, so each call records them. capture/tracker.cpp reads the same ones.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lowtide import private
from lowtide.ir.calls import KernelCall, Named

_SWITCHES: dict[str, private.Switch] = {
    **private.kernel_switches(),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "default_dtype": (
        lambda: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "flush_denormal": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
}
_GETTERS = tuple(get for get, _ in _SWITCHES.values())

Switches = tuple[Any, ...]
"""The setting of each."""


def current() -> Switches:
    return tuple([get() for get in _GETTERS])


def setting(name: str, differences: Named = ()) -> Any:
    """As it is for a call that was issued with these differences from now."""
    return dict(differences).get(name, _SWITCHES[name][0]())


def is_tuned(target: str, call: object) -> bool:
    """Whether cuDNN picks this kernel by timing: anew in each process, and at each size."""
    return "convolution" in target and isinstance(call, KernelCall) and setting("cudnn_benchmark", call.switches)


def changes(before: Switches, after: Switches) -> Named:
    if before == after:
        return ()
    return tuple((name, now) for name, was, now in zip(_SWITCHES, before, after, strict=True) if was != now)


def changed(base: Switches, differences: Named) -> Switches:
    return tuple((dict(zip(_SWITCHES, base, strict=True)) | dict(differences)).values()) if differences else base


def set_all(wanted: Switches) -> None:
    if wanted != current():
        for (get, put), setting in zip(_SWITCHES.values(), wanted, strict=True):
            if get() != setting:  # asked afresh, since one switch may set those under it
                put(setting)


def thread_modes() -> tuple[Any, ...]:
    """The grad mode, how many autocast contexts are open, and what they have set."""
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    autocast = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    return torch.is_grad_enabled(), depth, autocast


def set_thread_modes(modes: tuple[Any, ...]) -> None:
    grad, depth, autocast = modes
    private.set_grad_enabled(grad)
    while torch.autocast_decrement_nesting() >= depth:
        pass
    while torch.autocast_increment_nesting() < depth:
        pass
    for kind, enabled, dtype in autocast:
        torch.set_autocast_enabled(kind, enabled)
        torch.set_autocast_dtype(kind, dtype)


@contextmanager
def as_issued(autocast: Named, counts_versions: bool = False) -> Iterator[None]:
    """What a kernel that calls other operators finds in eager: no autograd, and autocast as the step had it."""
    before = [(kind, torch.get_autocast_dtype(kind)) for kind, _ in autocast]
    with private.kernel_dispatch(counts_versions):
        try:
            for kind, dtype in autocast:
                torch.set_autocast_enabled(kind, True)
                torch.set_autocast_dtype(kind, getattr(torch, dtype))
            yield
        finally:
            for kind, dtype in before:
                torch.set_autocast_dtype(kind, dtype)


@contextmanager
def switched(wanted: Switches, differences: Named = ()) -> Iterator[None]:
    before = current()
    try:
        set_all(changed(wanted, differences))
        yield
    finally:
        set_all(before)
