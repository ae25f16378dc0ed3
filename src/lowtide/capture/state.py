"""The modules and optimizers that the user has named, as they are at one call."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, islice
from operator import methodcaller
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lowtide import private
from lowtide.device import homes

ModulesAndOptimizers = Sequence[nn.Module | Optimizer]
_NATIVE_OWNERS = torch.jit.ScriptModule, nn.parallel.DistributedDataParallel


def innermost(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """These optimizers and all that they wrap, as Accelerate's and Lightning's do."""
    found = {id(optimizer): optimizer for optimizer in optimizers}
    waiting = list(optimizers)
    while waiting:
        for item in vars(waiting.pop()).values():
            for part in item if type(item) in (list, tuple) else (item,):
                if isinstance(part, Optimizer) and id(part) not in found:
                    waiting.append(found.setdefault(id(part), part))
    return list(found.values())


def state_of(optimizer: Optimizer) -> dict[Any, dict[str, Any]]:
    """Nothing for a wrapper that only passes on another's."""
    return vars(optimizer).get("state", {})


def _is_at_home(tensor: torch.Tensor) -> bool:
    return private.has_storage(tensor) and bool(homes.home_of(private.storage_of(tensor)))


def _items(tables: Iterable[Any]) -> list[Any]:
    return list(chain.from_iterable(map(methodcaller("values"), filter(len, tables))))


def _by_id(items: Sequence[Any]) -> dict[int, Any]:
    return dict(zip(map(id, items), items, strict=True))


class Declared:
    def __init__(self, state: ModulesAndOptimizers) -> None:
        self._roots = [item for item in state if isinstance(item, nn.Module)]
        self.optimizers = innermost([item for item in state if isinstance(item, Optimizer)])
        found, level = _by_id([None]), self._roots
        while level:  # `modules()` takes ten times as long
            count = len(found)
            found |= _by_id(level)
            level = _items(map(private.children_of, islice(found.values(), count, None)))
        self.modules: list[nn.Module] = list(found.values())[1:]
        self._kinds = set(map(type, self.modules))
        own = list(map(private.parameters_of, self.modules)), list(map(private.buffers_of, self.modules))
        self.tables = own[0] + own[1]
        """The modules' live tables of their own parameters and buffers."""
        parameters, buffers = map(_items, own)
        parameters += [p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]]
        distinct = _by_id([None, *parameters])
        self.parameter_count = len(distinct) - 1
        self.tensors: list[torch.Tensor] = list((distinct | _by_id(buffers)).values())[1:]
        """Parameters, and then buffers."""

    @cached_property
    def has_shards(self) -> bool:
        return any(base.__name__ == "FSDPModule" for kind in self._kinds for base in kind.__mro__)

    def gradients(self) -> dict[int, torch.Tensor]:
        """By the place of the parameter."""
        parameters = enumerate(self.tensors[: self.parameter_count])
        return {at: gradient for at, tensor in parameters if tensor.is_leaf and (gradient := tensor.grad) is not None}

    def optimizer_tensors(self) -> list[torch.Tensor]:
        """Their state, and those of their options that are tensors."""
        tables = [table for each in self.optimizers for table in (*state_of(each).values(), *each.param_groups)]
        items = _items([table for table in tables if isinstance(table, dict)])
        return [item for item in items if type(item) is torch.Tensor or isinstance(item, torch.Tensor)]

    def size_bytes(self, device: torch.device) -> int:
        """Of the weights, buffers, gradients and optimizer state that are there, and not at home."""
        tensors = [*self.tensors, *self.gradients().values(), *self.optimizer_tensors()]
        tensors = list(map(private.local_of, tensors)) if self.has_shards else tensors
        dense = (each for each in tensors if each.device == device and each.layout is torch.strided)
        whole = (each for each in dense if not each.is_nested and not nn.parameter.is_lazy(each))
        return sum(each.nbytes for each in whole if not (homes.are_in_use() and _is_at_home(each)))

    def modules_of(self, wanted: type | tuple[type, ...]) -> list[Any]:
        kinds = {kind for kind in self._kinds if issubclass(kind, wanted)}
        return [module for module in self.modules if type(module) in kinds] if kinds else []

    def bound(self) -> set[int]:
        """The ids of the tensors that PyTorch's own C++ holds: a scripted module's, and those of DDP's reducer."""
        owners = self.modules_of(_NATIVE_OWNERS)
        return {id(tensor) for owner in owners for tensor in (*owner.parameters(), *owner.buffers())}

    def state_count(self) -> tuple[int, ...]:
        """How many parameters each optimizer has state for."""
        return tuple(len(state_of(optimizer)) for optimizer in self.optimizers)

    @cached_property
    def _prefixed(self) -> list[tuple[nn.Module, str]]:
        several = len(self._roots) > 1
        return [(root, f"{type(root).__name__}#{at}" if several else "") for at, root in enumerate(self._roots)]

    @cached_property
    def module_paths(self) -> dict[int, str]:
        return {id(part): path for root, prefix in self._prefixed for path, part in root.named_modules(prefix=prefix)}

    @cached_property
    def names(self) -> dict[int, str]:
        """By the id of a parameter or buffer, or of this rank's part of one."""
        named = [pair for root, at in self._prefixed for pair in (*root.named_parameters(at), *root.named_buffers(at))]
        named += [(name, private.local_of(tensor)) for name, tensor in named if self.has_shards]
        return {id(tensor): name for name, tensor in reversed(named)}
