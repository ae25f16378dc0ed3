"""Builds a model with no memory behind its weights, so that any size can be captured."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lowtide.capture import private, trees
from lowtide.core.errors import LowtideError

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


def make_fake(model: nn.Module, inputs: Any, device: torch.device) -> Any:
    """Swap each tensor that is not on the device for a fake one that is. Tied weights stay tied."""
    mode = private.FakeTensorMode()
    fakes: dict[torch.Tensor, torch.Tensor] = {}

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != device.type and tensor not in fakes:
            made = private.FakeTensor(mode, tensor.detach().to("meta"), device)
            fakes[tensor] = nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made
        return fakes.get(tensor, tensor)

    for module in model.modules():
        own = [*module.named_parameters(recurse=False, remove_duplicate=False), *module.named_buffers(recurse=False)]
        for name, tensor in own + [pair for pair in vars(module).items() if torch.is_tensor(pair[1])]:
            setattr(module, name, fake(tensor))
    return trees.mapped(inputs, fake, torch.Tensor)
