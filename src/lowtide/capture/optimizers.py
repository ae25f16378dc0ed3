"""Turns `optimizer.step()` of a `torch.optim` class into updates that a plan can place, one for each parameter.

Only the class's own `step` is replaced, so wrappers, schedulers and hooks run as they always do. An update keeps the
optimizer's Python as it stood at that moment, so the step may then change it freely. State that an update will make is
*promised*: the optimizer gets tensors with no data at once, and to use one of them runs the update.

Any other class is followed operator by operator, and so is an update that cannot be split.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
from torch.optim import Optimizer

from lowtide import private
from lowtide.capture import access, sharded
from lowtide.capture.follower import Follower
from lowtide.capture.interfaces import Use
from lowtide.capture.paths import Form, StateEntry
from lowtide.capture.state import state_of
from lowtide.capture.tracker import Tracker, is_plain
from lowtide.capture.trail import FORM, WRITTEN
from lowtide.core import interrupts
from lowtide.core.graph import Phase
from lowtide.ir import switches
from lowtide.ir.calls import UPDATE, Layout, Member, Named, UpdateCall, View
from lowtide.ir.optimizers import code_path, deciding_options, is_separable, options_of, probe_update, splits_alike
from lowtide.ir.tensors import conformed, layout_of, start_bytes_of, view_of

State = dict[str, Any]
"""An optimizer's entry for one parameter."""
_SCALER_TENSORS = ("grad_scale", "found_inf")
"""What GradScaler leaves on a fused optimizer for the length of its step."""


@dataclass(frozen=True)
class Update:
    """One group's update, with all that its Python state was when `step()` was called."""

    optimizer: Optimizer
    step: Callable[[Optimizer], object]
    settings: dict[str, Any]
    """The optimizer's own attributes."""
    group: dict[str, Any]
    options: dict[str, Any]
    parameters: Sequence[torch.Tensor]
    states: Sequence[State]
    promises: Mapping[int, State] | None
    """By place, the tensors to fill with new state. None if `states` are the optimizer's own entries, and no copies."""

    def state_for(self, place: int, entries: Sequence[StateEntry], operands: Sequence[torch.Tensor | None]) -> State:
        """With the plan's tensors, since the optimizer's own are guarded. `operands` stand for their storages."""
        if self.promises is None:
            return self.states[place]
        state = dict(self.states[place])
        for key, _, operand, layout in entries:
            if operand is not None and (base := operands[operand]) is not None:
                state[key] = base if layout is None else view_of(base, layout, start_bytes_of(base))
        return state

    def keep_promise(self, place: int, state: State, tracker: Tracker) -> None:
        for key, promised in (self.promises or {}).get(place, {}).items():
            tracker.fill(promised, conformed(state[key], layout_of(promised)))

    def apply(self, members: Sequence[tuple[State, torch.Tensor, torch.Tensor]], tensors: Named) -> None:
        """Run the optimizer's own `step` on these (state, parameter, gradient), which are the plan's tensors."""
        twin, options = object.__new__(type(self.optimizer)), dict(self.options)
        vars(twin).update(self.settings, state={})
        for name, tensor in tensors:
            key, _, place = name.partition(".")
            if name in _SCALER_TENSORS:
                setattr(twin, name, tensor)
            else:
                options[key] = (
                    [tensor if str(n) == place else x for n, x in enumerate(options[key])] if place else tensor
                )
        try:
            for state, parameter, gradient in members:
                if gradient.dtype is not parameter.dtype:
                    parameter.grad_dtype = None
                parameter.grad, twin.state[parameter] = gradient, state
            twin.param_groups = [options | {"params": [parameter for _, parameter, _ in members]}]
            self.step(twin)
        finally:
            for _, parameter, _ in members:
                parameter.grad = None


class _StateIsPending(Exception):
    """The step has given the optimizer state that it has yet to compute."""


class Updates:
    def __init__(self, follower: Follower) -> None:
        self._follower, self._promised = follower, list[tuple[State, State]]()
        self.count = 0
        """How many calls of `step()` have become updates."""

    def step(self, real: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        follower = self._follower
        is_declared = any(optimizer is each for each in follower.segment.declared.optimizers)
        if not (is_declared and is_separable(optimizer)) or len(args) + len(kwargs) > 1 or {*kwargs} - {"closure"}:
            return interrupts.allowed(real, optimizer, *args, **kwargs)
        closure = args[0] if args else kwargs.get("closure")
        with torch.enable_grad():
            loss = interrupts.allowed(closure) if closure else None
        follower.segment.before_update()
        with follower.own_work():
            is_sharded = follower.segment.declared.has_shards and sharded.updates_shards(optimizer)
        with sharded.on_local_tensors(optimizer) if is_sharded else nullcontext(optimizer) as own:
            is_seen = self._issue_all(real, own)
        if is_seen is None:
            return interrupts.allowed(real, optimizer, lambda: loss)
        self.count += 1
        if is_seen:
            with follower.own_work():
                access.end_segment(follower, "another library can see what an optimizer updates")
        return loss

    def _issue_all(self, real: Callable[..., Any], optimizer: Optimizer) -> bool | None:
        """Returns whether one of its tensors is visible; or None, if it has to be followed operator by operator."""
        follower = self._follower
        groups = [(group, [p for p in group["params"] if p.grad is not None]) for group in optimizer.param_groups]
        groups = [(group, members) for group, members in groups if members]
        usual = not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda")
        with follower.own_work():
            splits = usual and all(_splits(follower.tracker, optimizer, group, members) for group, members in groups)
        if not splits:
            return None
        is_seen = False
        for group, members in groups:
            try:
                is_seen |= self._issue(real, optimizer, group, members)
            except _StateIsPending:
                with follower.own_work():
                    access.end_segment(follower, "the step gives an optimizer new state and then updates")
                is_seen |= self._issue(real, optimizer, group, members)
        return is_seen

    def _issue(
        self, step: Callable[..., Any], optimizer: Optimizer, group: dict[str, Any], parameters: list[torch.Tensor]
    ) -> bool:
        """Returns whether one of its tensors is visible."""
        follower, state, options = self._follower, state_of(optimizer), deciding_options(group)
        kept = states = list(map(dict, entries_of(optimizer, parameters)))
        if not set(map(type, chain.from_iterable(map(dict.values, states)))) <= {torch.Tensor}:
            kept = [{key: item for key, item in each.items() if isinstance(item, torch.Tensor)} for each in states]
        if promised := follower.segment.promised:  # by an earlier `step()`, which will have run by then
            waiting = [[private.storage_address(tensor) in promised for tensor in each.values()] for each in kept]
            if any(any(each) and not all(each) for each in waiting):
                raise _StateIsPending
            kept = [{} if any(flags) else each for each, flags in zip(kept, waiting, strict=True)]
        named = _tensor_options(optimizer, group)
        tensors: list[Any] = [*parameters, *[p.grad for p in parameters], *named.values()]
        tensors += chain.from_iterable(map(dict.values, kept))
        keys, name = tuple(map(tuple, kept)), type(optimizer).__name__
        signature = (
            f"{name} {id(optimizer)} {hash((*map(id, group['params']), keys))} {code_path(options)} {list(named)}"
        )
        settings = {key: item for key, item in vars(optimizer).items() if key not in _SCALER_TENSORS}
        promises: dict[int, State] = {}
        update = Update(optimizer, step, settings, group, options_of(group), parameters, states, promises)
        follower.phase = Phase.UPDATE
        try:
            is_seen = follower.issue_described(
                tensors, signature, partial(self._form, name, options, list(named), keys), update
            )
        finally:
            follower.phase = None
        if not group.get("fused"):
            torch.autograd.graph.increment_version(parameters)
        for at, entries in enumerate(follower.paths.forms[follower.segment.trail.rows[-1, FORM]].state):
            if entries and not states[at]:
                promises[at] = self._promise(state.setdefault(parameters[at], {}), entries)
        return is_seen

    def _promise(self, state: State, entries: Sequence[StateEntry]) -> State:
        """Returns other objects for the same tensors, which the step cannot point elsewhere."""
        follower, tracker = self._follower, self._follower.tracker
        with follower.own_work():
            made = {key: follower.new_pending(layout, size_bytes) for key, size_bytes, _, layout in entries if layout}
            for tensor in made.values():
                tracker.retire(tensor)
                follower.segment.promised.add(private.storage_address(tensor))
            state.update(made)
            self._promised.append((state, own := {key: tracker.in_owner(tensor) for key, tensor in made.items()}))
        return own

    def withdraw_promises(self) -> None:
        """After a failure, those that were not kept."""
        for state, promised in self._promised:
            for key, tensor in promised.items():
                if self._follower.tracker.status(tensor).hollow:
                    state.pop(key, None)

    def forget(self) -> None:
        self._promised.clear()

    def _form(
        self, name: str, options: Any, tensor_names: list[str], keys: Sequence[Sequence[str]], used: list[Use]
    ) -> Form:
        count, segment, views = (
            len(keys),
            self._follower.segment,
            [View(at, each.layout) for at, each in enumerate(used)],
        )
        parameters, gradients, rest = views[:count], views[count : 2 * count], iter(views[2 * count :])
        tensors = tuple((each, next(rest)) for each in tensor_names)
        state, written, outside = [], set(range(count)), segment.collect_outside()
        for parameter, gradient, own in zip(parameters, gradients, keys, strict=True):
            layouts, writes_gradient = probe_update(name, options, parameter.layout._replace(offset=0))
            kept = {key: next(rest) for key in own}
            if not all(used[view.value].number in outside for view in kept.values()):
                raise _StateIsPending
            entries = [
                StateEntry(key, layout.span_bytes, at, None if used[at].is_base else layout)
                for key, (at, layout, _) in kept.items()
            ]
            state.append(tuple(entries or (StateEntry(key, x.span_bytes, None, x) for key, x in layouts.items())))
            written.update(view.value for view in kept.values())
            written.update([gradient.value] * (writes_gradient or "grad_scale" in tensor_names))
        members = tuple(Member(p, options, g, at) for at, (p, g) in enumerate(zip(parameters, gradients, strict=True)))
        call = UpdateCall(name, members, tensors, switches=switches.changes(segment.switches, switches.current()))
        roles = tuple(WRITTEN * (at in written) for at in range(len(used)))
        return Form(UPDATE, call, roles, has_effects=True, state=tuple(state))


def _splits(tracker: Tracker, optimizer: Optimizer, group: dict[str, Any], parameters: list[torch.Tensor]) -> bool:
    """Whether these can be updated a few at a time, in place or from no state at all, with the same bits."""
    state, entries = state_of(optimizer), entries_of(optimizer, parameters)
    tensors: list[Any] = [*parameters, *[parameter.grad for parameter in parameters]]
    tensors += [item for entry in entries for item in entry.values() if isinstance(item, private.TensorBase)]
    if not tracker.are_plain(tensors) or not splits_alike(group, parameters, state) or _overlap(tensors):
        return False
    made = partial(_state_layouts, type(optimizer).__name__, deciding_options(group))
    usual = made(parameters[0]).keys()
    is_usual = len(tensors) == (2 + len(usual)) * len(parameters) and all(entry.keys() == usual for entry in entries)
    pairs = zip(parameters, entries, strict=True)
    return is_usual or all(not entry or _has_all(entry, made(parameter)) for parameter, entry in pairs)


def entries_of(optimizer: Optimizer, parameters: Sequence[torch.Tensor]) -> list[State]:
    """A tensor's hash is a call in Python, and its id is not."""
    by_id = dict(zip(map(id, state := state_of(optimizer)), state.values(), strict=True))
    return [by_id.get(key, {}) for key in map(id, parameters)]


def _has_all(entry: State, keys: Iterable[str]) -> bool:
    return all(isinstance(entry.get(key), torch.Tensor) for key in keys)


def _state_layouts(name: str, options: Named, parameter: torch.Tensor) -> dict[str, Layout]:
    return probe_update(name, options, layout_of(parameter)._replace(offset=0))[0]


def _overlap(tensors: Sequence[torch.Tensor]) -> bool:
    addresses = list(map(private.storage_address, tensors))
    if len(set(addresses)) == len(addresses):
        return False
    spans = sorted(
        zip(addresses, map(start_bytes_of, tensors), (layout_of(t).span_bytes for t in tensors), strict=True)
    )
    return any(one[0] == other[0] and one[1] + one[2] > other[1] for one, other in pairwise(spans))


def future_state(optimizers: Sequence[Optimizer]) -> Iterator[tuple[Optimizer, torch.Tensor, str, int]]:
    """What their first updates will make, as far as that can be told: for each parameter and key, its bytes."""
    for optimizer in (each for each in optimizers if is_separable(each) and not state_of(each)):
        for group in optimizer.param_groups:
            made = partial(_state_layouts, type(optimizer).__name__, deciding_options(group))
            for each in (each for each in group["params"] if each.requires_grad and is_plain(private.local_of(each))):
                layouts = made(private.local_of(each)).items()
                yield from ((optimizer, each, key, layout.span_bytes) for key, layout in layouts)


def future_state_bytes(optimizers: Sequence[Optimizer]) -> int:
    return sum(size_bytes for *_, size_bytes in future_state(optimizers))


def _tensor_options(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, torch.Tensor]:
    """By name; `betas.1` is the second of the betas."""
    found = {name: getattr(optimizer, name, None) for name in _SCALER_TENSORS}
    for key, value in options_of(group).items():
        found |= (
            {f"{key}.{at}": part for at, part in enumerate(value)} if type(value) in (list, tuple) else {key: value}
        )
    return {name: item for name, item in found.items() if isinstance(item, torch.Tensor)}
