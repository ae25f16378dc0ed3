"""`lowtide.offload`: for a model whose weights do not fit in the device's memory at all."""

from collections import Counter, defaultdict
from contextlib import closing
from typing import TypeVar

import torch
from torch import nn

from lowtide import private
from lowtide.capture import patches
from lowtide.capture.residence import Resident, is_large
from lowtide.capture.survey import Survey, unexplained
from lowtide.capture.tracker import is_plain
from lowtide.capture.visibility import is_mapped_from_file
from lowtide.core.errors import InputError
from lowtide.core.graph import Role
from lowtide.core.support import require_linux
from lowtide.device import homes
from lowtide.device.files import drop_file_pages
from lowtide.device.find import require_device
from lowtide.device.interface import Device
from lowtide.ir.tensors import layout_of, tensor_in

Model = TypeVar("Model", bound=nn.Module)


def offload(model: Model, device: str | torch.device | None = None) -> Model:
    """Move a model's weights to their home, one at a time, and return it: pinned host memory for a GPU, or a file.

    They stay ordinary tensors on `device`, which by default is the GPU if there is one. A planned step fetches each
    when it is needed, and keeps their gradients and optimizer state at home too. Other code uses them where they lie.
    Call it after any change of the model's type, and before an optimizer has state.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"lowtide.offload takes a module, not {type(model).__name__}")
    if patches.is_following():
        raise InputError("lowtide.offload cannot run inside a planned step. Call it before")
    require_linux()
    target = require_device(str(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device))
    sharing, leaving_bytes = defaultdict[int, list[torch.Tensor]](list), 0
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or not is_plain(tensor):
            raise InputError(
                f"{name} cannot be offloaded, since it is no dense tensor with data on the CPU or a GPU. Load the "
                "whole model on the CPU, with no device_map, and call any lazy module once"
            )
        sharing[private.storage_address(tensor)].append(tensor)
    for tensor, *_ in sharing.values():
        leaving_bytes += private.storage_of(tensor).nbytes() * (is_large(tensor) and not _is_there(tensor, target))
    homes.require_room(target, leaving_bytes, "offloading the weights")
    with torch.inference_mode(False), torch.no_grad():
        _add_aliases(sharing, target)
        for tensors in filter(None, sharing.values()):
            _move(tensors, target)
    for tensor in filter(is_large, model.parameters()):
        Resident(tensor, Role.PARAMETER).note_at_home()
    target.trim()
    return model


def _is_there(tensor: torch.Tensor, device: Device) -> bool:
    return tensor.device == device.place and bool(homes.home_of(private.storage_of(tensor)))


def _is_shared(storage: torch.UntypedStorage) -> bool:
    return storage.device.type == "cpu" and storage.is_shared()


def _add_aliases(sharing: dict[int, list[torch.Tensor]], device: Device) -> None:
    """On one device, an earlier `state_dict` moves with the weights. What NumPy or another process can see stays."""
    groups = {
        private.storage_of(own[0]): {id(x): x for x in own} for own in sharing.values() if own[0].device == device.place
    }
    doubted = {key: own for key, own in groups.items() if unexplained(key, own, Counter(), ())[0] or _is_shared(key)}
    if not doubted:
        return
    with closing(Survey(doubted, {key for own in doubted.values() for key in own}, 0)) as survey:
        for storage in doubted:
            can_move = survey.has_only_tensors(storage) and not _is_shared(storage)
            sharing[private.address_of(storage)] = list(survey.groups[storage].values()) if can_move else []


def _move(tensors: list[torch.Tensor], device: Device) -> None:
    """They share a storage, and go on doing so. Small ones are copied too, so that a checkpoint's file can close."""
    old = private.storage_of(tensors[0])
    is_mapped = is_mapped_from_file(old)
    if _is_there(tensors[0], device) or not (is_large(tensors[0]) or is_mapped or old.device != device.place):
        return
    if is_large(tensors[0]):
        new = private.storage_of(homes.copy_at_home(old, device))
    else:
        new = torch.UntypedStorage(old.nbytes(), device=device.place).copy_(old)
    for tensor in tensors:
        if (gradient := tensor.grad if tensor.is_leaf else None) is not None:
            tensor.grad = None
        tensor.data = tensor_in(new, layout_of(tensor))
        if gradient is not None:
            tensor.grad = gradient.to(device.place)
    if is_mapped and not private.tensor_count(old):
        drop_file_pages(old)
