"""Turns `optimizer.step()` of a `torch.optim` class into updates that a plan can place, one for each parameter.

It is done in a step hook, so wrappers, schedulers and the user's own hooks run as they always do. The hook then
hands the real `step` an optimizer with no parameters. Any other class is followed operator by operator.
"""

from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lowtide import private
from lowtide.capture import access
from lowtide.capture.follower import Follower
from lowtide.capture.paths import Node, StateEntry
from lowtide.core.graph import Phase
from lowtide.ir import switches
from lowtide.ir.calls import UPDATE, Member, UpdateCall, View
from lowtide.ir.optimizers import code_path, deciding_options, is_separable, options_of, probe_update, splits_alike
from lowtide.ir.tensors import layout_of

_SCALER_TENSORS = ("grad_scale", "found_inf")
"""What GradScaler leaves on a fused optimizer for the length of its step."""


@dataclass(frozen=True)
class Update:
    """One group's update, with all that its Python state was when `step()` was called."""

    optimizer: Optimizer
    group: dict[str, Any]
    options: dict[str, Any]
    parameters: Sequence[torch.Tensor]
    states: Sequence[dict[str, Any]]
    """The optimizer's own entry for each parameter."""


def without_parameters(optimizer: Optimizer) -> Optimizer:
    """Another object of the same class and settings, whose groups and state can be set without anyone seeing it."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=[], state={})
    for name in _SCALER_TENSORS:
        vars(twin).pop(name, None)
    return twin


class _UnmadeState(UserDict):
    """An optimizer's state while its first update waits. Any use of it makes that update run."""

    def __init__(self, state: Any, before_use: Callable[[], None]) -> None:
        self.real, self._before_use = state, before_use

    @property
    def data(self) -> Any:  # type: ignore[override]
        self._before_use()
        return self.real

    def __getitem__(self, key: Any) -> Any:
        return self.data[key]


def state_of(optimizer: Optimizer) -> dict[Any, dict[str, Any]]:
    state: Any = vars(optimizer).get("state", {})
    return state.real if isinstance(state, _UnmadeState) else state


class Updates:
    def __init__(self, follower: Follower, is_followed: Callable[[], bool]) -> None:
        """`is_followed` says whether the step's own code is running, in this thread."""
        self._follower, self._is_followed = follower, is_followed
        self._unmade: list[Optimizer] = []
        self.count = 0
        """How many calls of `step()` have become updates."""

    @contextmanager
    def standing_in(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        with ExitStack() as hooks:
            for optimizer in filter(is_separable, optimizers):
                hooks.callback(optimizer.register_step_pre_hook(self._before_step).remove)
            hooks.callback(self.reveal_state)
            yield

    def reveal_state(self) -> None:
        while self._unmade:
            optimizer = self._unmade.pop()
            optimizer.state = state_of(optimizer)  # type: ignore[assignment]

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (
            not self._is_followed()
            or args[0] is not optimizer
            or len(args) + len(kwargs) > 2
            or {*kwargs} - {"closure"}
        ):
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = [(group, [p for p in group["params"] if p.grad is not None]) for group in optimizer.param_groups]
        usual = not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda")
        if not usual or any(p.grad.layout is not torch.strided for _, members in groups for p in members):
            return (optimizer, lambda: loss), {}
        if not all(splits_alike(group, members, state_of(optimizer)) for group, members in groups):
            return (optimizer, lambda: loss), {}
        for group, members in groups:
            if members:
                self._issue(optimizer, group, members)
        self.count += 1
        if self._follower.shared:
            with self._follower.own_work():
                access.settle_shared(self._follower)
        return (without_parameters(optimizer), lambda: loss), {}

    def _issue(self, optimizer: Optimizer, group: dict[str, Any], parameters: list[torch.Tensor]) -> None:
        follower, state, options = self._follower, state_of(optimizer), deciding_options(group)
        states = [state.get(parameter, {}) for parameter in parameters]
        kept = [[(key, item) for key, item in each.items() if isinstance(item, torch.Tensor)] for each in states]
        named = _tensor_options(optimizer, group)
        tensors: list[Any] = [*parameters, *[p.grad for p in parameters], *named.values()]
        tensors += [tensor for each in kept for _, tensor in each]
        keys = tuple(tuple([key for key, _ in each]) for each in kept)
        signature = f"{type(optimizer).__name__} {id(optimizer)} {hash((*map(id, parameters), keys))}"
        describe = partial(self._node, type(optimizer).__name__, options, list(named), keys)
        update = Update(optimizer, group, options_of(group), parameters, states)
        follower.phase = Phase.UPDATE
        try:
            follower.issue_described(tensors, f"{signature} {code_path(options)} {list(named)}", describe, update)
        finally:
            follower.phase = None
        if not group.get("fused"):
            torch.autograd.graph.increment_version(parameters)
        unmade = [at for at, each in enumerate(follower.segment.node.state) if each and each[0].number is None]
        for at in unmade:  # in eager's order
            states[at] = state.setdefault(parameters[at], states[at])
        if unmade and optimizer not in self._unmade:
            self._unmade.append(optimizer)
            optimizer.state = _UnmadeState(state, self._before_use)  # type: ignore[assignment]

    def _before_use(self) -> None:
        if self._is_followed():
            with self._follower.own_work():
                access.end_segment(self._follower, "the step uses an optimizer's state before its first update has run")

    def _node(
        self, name: str, options: Any, tensor_names: list[str], keys: Sequence[Sequence[str]], used: list[View]
    ) -> Node:
        count, segment = len(keys), self._follower.segment
        parameters, gradients, rest = used[:count], used[count : 2 * count], iter(used[2 * count :])
        tensors = tuple((each, next(rest)) for each in tensor_names)
        state, writes = [], [view.value for view in parameters]
        for parameter, gradient, own in zip(parameters, gradients, keys, strict=True):
            sizes, writes_gradient = probe_update(name, options, parameter.layout._replace(offset=0))
            entries = [StateEntry(key, (view := next(rest)).layout.span_bytes, view.value) for key in own]
            state.append(tuple(entries or (StateEntry(key, size, None) for key, size in sizes.items())))
            writes += [entry.number for entry in entries if entry.number is not None]
            writes += [gradient.value] * (writes_gradient or "grad_scale" in tensor_names)
        if any(entry.number in segment.flow.makers for each in state for entry in each):
            self._follower.refuse("the step gives an optimizer new state and then updates. Load the state outside it")
        members = tuple(Member(p, options, g, at) for at, (p, g) in enumerate(zip(parameters, gradients, strict=True)))
        call = UpdateCall(name, members, tensors, switches=switches.changes(segment.switches, switches.current()))
        reads = tuple(dict.fromkeys(view.value for view in used))
        return Node(UPDATE, call, reads, tuple(dict.fromkeys(writes)), has_effects=True, state=tuple(state))


def future_state_bytes(optimizers: Sequence[Optimizer]) -> int:
    """What their first updates will make, as far as that can be told."""
    total_bytes = 0
    for optimizer in (each for each in optimizers if is_separable(each) and not state_of(each)):
        for group in optimizer.param_groups:
            name, options = type(optimizer).__name__, deciding_options(group)
            layouts = [layout_of(each)._replace(offset=0) for each in group["params"] if each.requires_grad]
            total_bytes += sum(sum(probe_update(name, options, layout)[0].values()) for layout in layouts)
    return total_bytes


def _tensor_options(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, torch.Tensor]:
    """By name; `betas.1` is the second of the betas."""
    found = {name: getattr(optimizer, name, None) for name in _SCALER_TENSORS}
    for key, value in options_of(group).items():
        found |= (
            {f"{key}.{at}": part for at, part in enumerate(value)} if type(value) in (list, tuple) else {key: value}
        )
    return {name: item for name, item in found.items() if isinstance(item, torch.Tensor)}


def apply_update(
    update: Update, members: Sequence[tuple[int, torch.Tensor, torch.Tensor]], tensors: dict[str, torch.Tensor]
) -> None:
    """Run the optimizer's own `step` on these (place, parameter, gradient), which are the plan's tensors."""
    twin, options = without_parameters(update.optimizer), dict(update.options)
    for name, tensor in tensors.items():
        key, _, place = name.partition(".")
        if name in _SCALER_TENSORS:
            setattr(twin, name, tensor)
        else:
            options[key] = [tensor if str(at) == place else x for at, x in enumerate(options[key])] if place else tensor
    try:
        for at, parameter, gradient in members:
            if gradient.dtype is not parameter.dtype:
                parameter.grad_dtype = None
            parameter.grad, twin.state[parameter] = gradient, update.states[at]
        twin.param_groups = [options | {"params": [parameter for _, parameter, _ in members]}]
        private.unhooked_step(type(twin))(twin)
    finally:
        for _, parameter, _ in members:
            parameter.grad = None
