"""Decides whether a plan is valid for a call, and finds the tensors that it will run on.

A plan holds for one signature: the arguments' structure and plain values, every tensor's layout, which tensors share
memory, which gradients exist, PyTorch's modes, and all the Python state that the step may have read. This is tested at
every call, so each test runs over whole lists in compiled code, and only a failure is looked at item by item.
"""

import operator
from collections.abc import Sequence
from itertools import compress, count
from typing import Any

import torch
from torch.optim import Optimizer

from lowtide.capture import private, trees
from lowtide.capture.builder import is_movable
from lowtide.capture.places import Unchanged, same
from lowtide.capture.step import Recording

_ANY_TENSOR = object()
_GRADIENT = operator.attrgetter("grad")


class Call:
    """A call's arguments, taken apart once for every plan that is tried."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nodes = list(trees.walk((args, kwargs)))
        self.items = [item for _, item, _ in nodes]
        self.paths = [("args" if path.startswith("[0]") else "kwargs") + path[3:] for path, _, _ in nodes]
        self.structure: list[object] = [
            _ANY_TENSOR if torch.is_tensor(item) else trees.fingerprint(item) if parts is None else (type(item), *parts)
            for _, item, parts in nodes
        ]
        self.modes = {
            "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
            "autocast": torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
            "CUDA's autocast": torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            "the default dtype": torch.get_default_dtype(),
            "the number of threads": torch.get_num_threads(),
            "a torch.backends switch": private.kernel_switches(),
        }


class Mismatch(Exception):
    """The plan is not for this call. The message names what differs."""


class Signature:
    """Holds no input and no gradient of the call that it was made from."""

    def __init__(self, recording: Recording, call: Call, optimizers: Sequence[Optimizer], moved: set[int]) -> None:
        """`moved` are the initial values that the plan spills."""
        self._structure, self._modes = call.structure, call.modes
        self._places = Unchanged([place for place in recording.guards if not _has_replaceable(place.before)])
        self._patterns = [(p.get, _pattern(p.before), p.path) for p in recording.guards if _has_replaceable(p.before)]

        self._optimizers = optimizers
        updated = [(u.optimizer, u.members[0][1]) for u in recording.updates.values() if u.separable]
        self._updated = [{id(p) for owner, p in updated if owner is each} for each in optimizers]
        self._optimizer_forms = self._forms()

        paths: list[str] = []
        tensors = self._replaceable(call, paths)
        known = {id(tensor) for tensor in tensors} | {id(leaf.grad) for leaf, _, _ in recording.leaves}
        needed = [leaf for leaf, _, _ in recording.leaves] + [found.tensor for found in recording.outside]
        self._fixed = list({id(tensor): tensor for tensor in needed if id(tensor) not in known}.values())
        positions = {id(tensor): at for at, tensor in enumerate(tensors + self._fixed)}
        self._leaves = [positions[id(leaf)] for leaf, _, _ in recording.leaves]
        tensors, self._has_gradient = self._gather(call)
        paths += ["a weight or a gradient"] * (len(tensors) - len(paths))
        self._paths, self._descriptions = paths, list(map(_describe, tensors))
        self._layouts_hold, self._sharing = private.layout_guard(tensors), _sharing(tensors)
        self.positions = {id(tensor): at for at, tensor in enumerate(tensors)}
        """Where each tensor of the recorded call is in the list that `bind` returns. Valid while that call lasts."""
        initial = {found.value: self.positions[id(found.tensor)] for found in recording.outside}
        self._facts = [(recipe, {v: initial[v] for v in recipe.sources}, answer) for recipe, answer in recording.facts]
        self._moved = [self.positions[id(found.tensor)] for found in recording.outside if found.value in moved]

    def bind(self, call: Call) -> list[torch.Tensor]:
        """The tensors of this call, or `Mismatch`."""
        if call.structure != self._structure:
            raise Mismatch(call.paths[_first_difference(call.structure, self._structure)])
        if call.modes != self._modes:
            raise Mismatch(next(name for name, value in call.modes.items() if value != self._modes[name]))
        if changed := self._places.first_change():
            raise Mismatch(changed.path)
        if self._forms() != self._optimizer_forms:
            raise Mismatch("an optimizer's options, hooks or state")
        tensors, has_gradient = self._gather(call)
        if has_gradient != self._has_gradient:
            raise Mismatch("which gradients exist")
        if not self._layouts_hold(*tensors):
            for path, before, now in zip(self._paths, self._descriptions, map(_describe, tensors), strict=True):
                if now != before:
                    raise Mismatch(f"the {next(name for name in now if now[name] != before[name])} of {path}")
        if (sharing := _sharing(tensors)) != self._sharing:
            raise Mismatch(f"what shares memory with {self._paths[_first_difference(sharing, self._sharing)]}")
        if not all(is_movable(tensors[at]) for at in self._moved):
            raise Mismatch("a weight that can no longer be spilled")
        for recipe, sources, answer in self._facts:
            if not torch.equal(recipe.run({value: tensors[at] for value, at in sources.items()}), answer):
                raise Mismatch("whether the attention mask masks anything")
        return tensors

    def _replaceable(self, call: Call, paths: list[str]) -> list[torch.Tensor]:
        """The tensors that may be other objects at each call. Their paths are added to `paths`."""
        tensors = [item for item in call.items if isinstance(item, torch.Tensor)]
        paths += [path for path, item in zip(call.paths, call.items, strict=True) if isinstance(item, torch.Tensor)]
        if any(tensor.requires_grad and not tensor.is_leaf for tensor in tensors):
            raise Mismatch("an argument's autograd history")
        for get, pattern, path in self._patterns:
            if not _match(get(), pattern, tensors):
                raise Mismatch(path)
            paths += [path] * (len(tensors) - len(paths))
        return tensors

    def _gather(self, call: Call) -> tuple[list[torch.Tensor], list[bool]]:
        tensors = self._replaceable(call, []) + self._fixed
        gradients = list(map(_GRADIENT, map(tensors.__getitem__, self._leaves)))
        has_gradient = [gradient is not None for gradient in gradients]
        return tensors + list(compress(gradients, has_gradient)), has_gradient

    def _forms(self) -> list[Any]:
        """What decides an optimizer's memory: options that choose a code path, and state that no update sizes."""
        return [
            (
                [[_form(value) for key, value in group.items() if "lr" not in key] for group in optimizer.param_groups],
                private.has_step_hooks(optimizer),
                len(set(map(id, optimizer.state)) - updated),
            )
            for optimizer, updated in zip(self._optimizers, self._updated, strict=True)
        ]


def _first_difference(now: list[Any], before: list[Any]) -> int:
    return next(compress(count(), map(operator.ne, now, before)))


def _form(option: Any) -> object:
    if isinstance(option, list):  # the parameters, or their names
        return tuple(map(id, option))
    return bool(option) if isinstance(option, bool | float) or option is None else type(option)


def _is_replaceable(item: Any) -> bool:
    """A parameter must stay the same object. Any other plain tensor may give way to one of the same layout."""
    if not isinstance(item, torch.Tensor) or item.layout is not torch.strided or item.is_nested:
        return False
    return not isinstance(item, torch.nn.Parameter) and not (item.requires_grad and item.is_leaf)


def _has_replaceable(item: Any) -> bool:
    return any(map(_has_replaceable, item)) if type(item) is tuple else _is_replaceable(item)


def _pattern(item: Any) -> Any:
    return tuple(map(_pattern, item)) if type(item) is tuple else _ANY_TENSOR if _is_replaceable(item) else item


def _match(item: Any, pattern: Any, tensors: list[torch.Tensor]) -> bool:
    if pattern is _ANY_TENSOR:
        tensors.append(item)
        return isinstance(item, torch.Tensor)
    if type(item) is tuple and type(pattern) is tuple:
        return len(item) == len(pattern) and all(_match(*pair, tensors) for pair in zip(item, pattern, strict=True))
    return same(item, pattern)


def _sharing(tensors: list[torch.Tensor]) -> list[int]:
    """For each tensor, the position of the last one that starts at the same address."""
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    return list(map(dict(zip(addresses, count(), strict=False)).__getitem__, addresses))


def _describe(tensor: torch.Tensor) -> dict[str, Any]:
    plain = tensor.layout is torch.strided and not tensor.is_nested
    return {
        "kind": (plain, type(tensor).__torch_dispatch__, tensor.is_conj(), tensor.is_neg()),
        "shape": plain and tensor.shape,
        "strides": plain and tensor.stride(),
        "dtype": tensor.dtype,
        "device": tensor.device,
        "requires_grad": tensor.requires_grad,
    }
