"""`budget="auto"`: what the process can really have, rounded so that a restart finds its stored plans."""

import logging

import torch

from lowtide.capture.state import Declared
from lowtide.core.budget import Budget, format_bytes, rounded_down
from lowtide.device.find import require_device
from lowtide.device.interface import Device
from lowtide.distributed.agreement import Agreement
from lowtide.planning.planner import Planner

_LOG = logging.getLogger("lowtide")
_GIVEN_UP_SHARE = 0.25
"""Of what a plan that has run out of memory needs beside the state."""


def device_of(tensors: list[torch.Tensor]) -> Device:
    return require_device(next((str(each.device) for each in tensors if each.is_cuda), "cpu"))


def choose_budget(planner: Planner, declared: Declared, given: list[torch.Tensor], ranks: Agreement) -> None:
    """The least of all ranks."""
    device = device_of([*declared.tensors, *given])
    budget = Budget(max(1, rounded_down(ranks.least(_room_bytes(device, declared)))))
    planner.change(budget=budget)
    _LOG.info(
        "Chose a budget of %s, from the memory that is free on %s", format_bytes(planner.limit_bytes), device.place
    )


def lower_budget(planner: Planner, declared: Declared, device: Device, peak_bytes: int, state_bytes: int) -> None:
    """A plan with this peak has run out of memory."""
    lower_bytes = peak_bytes - max(1, int(_GIVEN_UP_SHARE * (peak_bytes - state_bytes)))
    budget_bytes = max(1, rounded_down(min(lower_bytes, planner.limit_bytes - 1, _room_bytes(device, declared))))
    planner.change(budget=Budget(budget_bytes))
    sizes = map(format_bytes, (peak_bytes, budget_bytes))
    _LOG.warning("lowtide: memory ran out under a plan of %s. It goes on with a budget of %s", *sizes)


def _room_bytes(device: Device, declared: Declared) -> int:
    if arena := device.arena():
        arena.release()
    return max(0, device.room_bytes(declared.size_bytes(device.place)))
