"""Decides whether a plan is valid for a call, and finds the tensors that it will run on.

A plan holds for one signature: the arguments' structure and plain values, every tensor's layout, which tensors share
memory, which gradients exist, PyTorch's modes, and all the Python state that the step may have read.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from lowtide.capture import private, trees
from lowtide.capture.builder import is_movable
from lowtide.capture.step import Recording
from lowtide.capture.watch import same

_ANY_TENSOR = object()
_ASPECTS = (
    "shape",
    "strides",
    "dtype",
    "device",
    "conjugation",
    "negation",
    "requires_grad",
    "hooks",
    "sharing of memory",
)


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
        simple = [p for p in recording.guards if not torch.is_tensor(p.before) and not _is_filled_tuple(p.before)]
        self._simple = [p.get for p in simple], [p.before for p in simple], [p.path for p in simple]
        rest = [p for p in recording.guards if torch.is_tensor(p.before) or _is_filled_tuple(p.before)]
        self._patterns = [(place.get, _pattern(place.before), place.path) for place in rest]

        self._optimizers = optimizers
        updated = [(id(u.optimizer), u.members[0][1]) for u in recording.updates.values() if u.separable]
        self._updated = [{id(p) for owner, p in updated if owner == id(each)} for each in optimizers]
        self._optimizer_forms = self._forms()

        self._fixed: list[torch.Tensor] = []
        self._leaves: list[int] = []
        paths: list[str] = []
        tensors = self._gather(call, paths)
        known = {id(tensor) for tensor in tensors} | {id(leaf.grad) for leaf, _, _ in recording.leaves}
        needed = [leaf for leaf, _, _ in recording.leaves] + [found.tensor for found in recording.outside]
        self._fixed = list({id(tensor): tensor for tensor in needed if id(tensor) not in known}.values())
        positions = {id(tensor): at for at, tensor in enumerate(tensors + self._fixed)}
        self._leaves = [positions[id(leaf)] for leaf, _, _ in recording.leaves]
        paths += ["a tensor that the step uses"] * len(self._fixed)
        self._paths = paths + [f"{paths[at]}.grad" for at in self._leaves]
        tensors = self._gather(call)
        self._descriptions = _describe(tensors)
        self.positions = {id(tensor): at for at, tensor in enumerate(tensors)}
        """Where each tensor of the recorded call is in the list that `bind` returns. Valid while that call lasts."""
        self._moved = [self.positions[id(found.tensor)] for found in recording.outside if found.value in moved]

    def bind(self, call: Call) -> list[Any]:
        """The tensors of this call, or `Mismatch`."""
        if call.structure != self._structure:
            at = next(
                at for at, pair in enumerate(zip(call.structure, self._structure, strict=False)) if pair[0] != pair[1]
            )
            raise Mismatch(call.paths[at])
        if call.modes != self._modes:
            raise Mismatch(next(name for name, value in call.modes.items() if value != self._modes[name]))
        getters, expected, paths = self._simple
        if not all(map(operator.is_, map(operator.call, getters), expected)):
            for get, before, path in zip(getters, expected, paths, strict=True):
                if not same(get(), before):
                    raise Mismatch(path)
        if self._forms() != self._optimizer_forms:
            raise Mismatch("an optimizer's options, hooks or state")
        tensors = self._gather(call)
        if (found := _describe(tensors)) != self._descriptions:
            at = next(at for at, description in enumerate(found) if description != self._descriptions[at])
            pairs = zip(_ASPECTS, found[at], self._descriptions[at], strict=False)
            aspect = next((name for name, now, before in pairs if now != before), "existence")
            raise Mismatch(f"the {aspect} of {self._paths[at]}")
        if not all(is_movable(tensors[at]) for at in self._moved):
            raise Mismatch("a weight that can no longer be spilled")
        return tensors

    def _gather(self, call: Call, paths: list[str] | None = None) -> list[Any]:
        tensors = [item for item in call.items if isinstance(item, torch.Tensor)]
        if paths is not None:
            paths += [path for path, item in zip(call.paths, call.items, strict=True) if isinstance(item, torch.Tensor)]
        for get, pattern, path in self._patterns:
            if not _match(get(), pattern, tensors):
                raise Mismatch(path)
            if paths is not None:
                paths += [path] * (len(tensors) - len(paths))
        tensors += self._fixed
        return tensors + [tensors[at].grad for at in self._leaves]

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


def _form(option: Any) -> object:
    if isinstance(option, list):  # the parameters, or their names
        return tuple(map(id, option))
    return bool(option) if isinstance(option, bool | float) or option is None else type(option)


def _is_filled_tuple(item: Any) -> bool:
    return type(item) is tuple and any(True for _ in _tensors_in(item))


def _tensors_in(item: Any) -> Iterator[torch.Tensor]:
    if isinstance(item, torch.Tensor):
        yield item
    elif type(item) is tuple:
        for part in item:
            yield from _tensors_in(part)


def _pattern(item: Any) -> Any:
    """A parameter must stay the same object. Any other tensor may be replaced by one of the same layout."""
    if isinstance(item, torch.Tensor) and not (item.requires_grad and item.is_leaf):
        return _ANY_TENSOR
    return tuple(map(_pattern, item)) if type(item) is tuple else item


def _match(item: Any, pattern: Any, tensors: list[Any]) -> bool:
    if isinstance(item, torch.Tensor):
        tensors.append(item)
        return pattern is _ANY_TENSOR or pattern is item
    if type(item) is tuple and type(pattern) is tuple:
        return len(item) == len(pattern) and all(_match(*pair, tensors) for pair in zip(item, pattern, strict=True))
    return same(item, pattern)


def _describe(tensors: list[Any]) -> list[tuple[Any, ...]]:
    """One entry for each tensor, with `_ASPECTS` as its fields."""
    found: list[tuple[Any, ...]] = []
    first: dict[int, int] = {}
    seen: dict[int, tuple[Any, ...]] = {id(None): ()}
    for at, t in enumerate(tensors):
        if id(t) not in seen:
            try:
                sharing = first.setdefault(t.data_ptr(), at)
                hooks = t.requires_grad and private.tensor_hooks(t)
                grad = t.requires_grad and (t.is_leaf,)
                seen[id(t)] = t.shape, t.stride(), t.dtype, t.device, t.is_conj(), t.is_neg(), grad, hooks, sharing
            except RuntimeError:  # a sparse tensor, say: one that the step used would have been refused
                seen[id(t)] = (t.layout,)
        found.append(seen[id(t)])
    return found
