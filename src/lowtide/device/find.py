"""From a device's name to the device."""

from functools import cache

import torch

from lowtide.core.errors import InputError, unknown
from lowtide.device.cpu import Cpu
from lowtide.device.cuda import Cuda
from lowtide.device.interface import Device

_KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda}


def require_device(name: str) -> Device:
    """`cpu`, `cuda` or `cuda:N`; or `InputError`, if this machine cannot run kernels there."""
    kind, colon, number = str(name).partition(":")
    if kind not in _KINDS or (colon and not number.isdecimal()):
        raise unknown("device", name, _KINDS)
    if kind == "cpu":
        return _device(torch.device("cpu"))
    if not torch.cuda.is_available():
        cause = "this machine has no CUDA device" if torch.version.cuda else "this PyTorch was built without CUDA"
        raise InputError(f"nothing can run on {name!r}: {cause}. Use the device cpu, or estimate the costs")
    index = int(number) if number else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise InputError(f"there is no {name!r}: the last CUDA device is cuda:{torch.cuda.device_count() - 1}")
    return _device(torch.device("cuda", index))


@cache
def _device(place: torch.device) -> Device:
    return _KINDS[place.type](place)
