"""Runs a kernel that needs Python around it: a generator, a context, or care that a write happens only once."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from lowtide import private
from lowtide.ir import batch_norm, kernels, switches
from lowtide.ir.calls import FUSED
from lowtide.ir.tensors import conformed, find_operator, flat
from lowtide.runtime.launches import Launch
from lowtide.runtime.table import Norm, Special
from lowtide.runtime.templates import filled


class Host(Protocol):
    """A `Run`."""

    statistics: dict[int, batch_norm.Statistics]

    def arm(self, script: ctypes.c_void_p | None) -> None: ...
    def first_write(self, position: int, tensors: Sequence[torch.Tensor]) -> bool: ...
    def running_statistics(self, position: int, tensors: Sequence[torch.Tensor], needed: bool) -> Sequence[Any]: ...
    def generator(self, position: int) -> torch.Generator: ...
    def as_default_generator(self, position: int) -> Any: ...


def run_kernel(
    host: Host,
    launch: Launch,
    special: Special,
    operands: list[Any],
    positions: Sequence[int],
    script: Any,
    conforms: bool,
) -> list[Any]:
    """Its new tensors. `positions` are those of the nodes that it stands for, its own first."""
    template, position = launch.template, positions[0]
    if special.unless_done and not host.first_write(position, [operands[at] for at in special.unless_done]):
        return []
    if template.statistics and special.norm is not Norm.REUSES:
        norm, given = (
            positions[template.operands[template.statistics[0]].source],
            [operands[at] for at in template.statistics],
        )
        for at, tensor in zip(
            template.statistics, host.running_statistics(norm, given, template.target == FUSED), strict=True
        ):
            operands[at] = tensor
    args, kwargs = launch.arguments
    args, kwargs = (
        filled(args, operands.__getitem__),
        {name: filled(item, operands.__getitem__) for name, item in kwargs.items()},
    )
    kernel = find_operator(template.target)
    with ExitStack() as contexts:
        if template.random and (overload := kernels.taking_generator(kernel)):
            kernel = overload
            _give_generator(kernel, args, kwargs, host.generator(position))
        elif template.random:
            contexts.enter_context(host.as_default_generator(position))
        if template.autocast or template.is_foreign:
            contexts.enter_context(switches.as_issued(template.autocast))
        if template.grad:
            contexts.enter_context(torch.enable_grad())
        function: Callable[..., Any] = private.entry_point(kernel)
        if special.norm is Norm.REUSES:
            function, args, kwargs = batch_norm.recompute, [args[0], args[2], host.statistics[position]], {}
        host.arm(script)
        try:
            returned = flat(function(*args, **kwargs))
        finally:
            host.arm(None)
    made: list[Any] = [None] * len(template.results)
    for slot, tensor in zip(template.slots, returned, strict=False):
        if slot is not None:
            made[slot] = conformed(tensor, launch.results[slot]) if conforms else tensor
    if special.norm is Norm.KEEPS:
        host.statistics[position] = batch_norm.keep_statistics(args[1], made[1], made[2])
    return made


def _give_generator(
    kernel: private.OpOverload, args: list[Any], kwargs: dict[str, Any], generator: torch.Generator
) -> None:
    if (place := kernels.argument_names(kernel).index("generator")) < len(args):
        args[place] = generator
    else:
        kwargs["generator"] = generator
