"""Builds a model with no memory behind its weights, so that any size can be captured."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lowtide.capture import trees
from lowtide.capture.loading import new_tracker
from lowtide.core.errors import LowtideError
from lowtide.ir.tensors import layout_of

_MAX_REAL_INPUT_BYTES = 2**28
Made = tuple[nn.Module, Any]
"""A model and its inputs."""


def on_meta(make: Callable[[], Made]) -> Made:
    """A constructor that reads tensor values fails on `meta`. It runs again with only its parameters there."""
    try:
        with torch.device("meta"):
            return make()
    except LowtideError:
        raise
    except (RuntimeError, TypeError) as error:
        if "meta" not in str(error).lower():
            raise
    moved: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}

    def move(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta:
            return parameter
        twin = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        return moved.setdefault(id(parameter), (parameter, twin))[1]

    with register_module_parameter_registration_hook(move):  # type: ignore[arg-type]
        return make()


def without_data(model: nn.Module, inputs: Any, device: torch.device) -> Any:
    """Swap each tensor that is not on the device for one that is, and has no data. Tied weights stay tied.

    Inputs of integers or booleans are ones instead, since libraries look at masks and token ids to choose kernels.
    """
    tracker, swapped = new_tracker(), dict[torch.Tensor, torch.Tensor]()

    def hollow(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != device.type and tensor not in swapped:
            layout = layout_of(tensor)
            made = tracker.make(layout.shape, layout.stride, 0, layout.span_bytes, tensor.dtype, device)
            swapped[tensor] = nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made
        return swapped.get(tensor, tensor)

    def as_input(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() or tensor.is_complex() or tensor.nbytes > _MAX_REAL_INPUT_BYTES:
            return hollow(tensor)
        if tensor not in swapped:
            swapped[tensor] = torch.ones_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
        return swapped[tensor]

    for module in model.modules():
        own = [*module.named_parameters(recurse=False, remove_duplicate=False), *module.named_buffers(recurse=False)]
        for name, tensor in own + [pair for pair in vars(module).items() if torch.is_tensor(pair[1])]:
            setattr(module, name, hollow(tensor))
    return trees.mapped(inputs, as_input, torch.Tensor)
