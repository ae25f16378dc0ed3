"""Optimizer steps as opaque operators that call the user's own optimizer.

Tracing an optimizer would freeze its learning rate and step count. Instead each parameter gets one update, where
that is known to give the same bits, and any other optimizer is one operator that may touch all state. Sizes come
from a scratch optimizer on a scratch parameter.
"""

import inspect
import math
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from lowtide.capture import private
from lowtide.capture.builder import Unsupported
from lowtide.capture.calls import Layout, View, encode
from lowtide.capture.generators import default_generator
from lowtide.capture.recorder import Recorder, is_recording
from lowtide.core.graph import Operator, Phase, Role, Storage, allocation_bytes

UPDATE = "optimizer.step"
_SEPARABLE = (
    *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta"),
    *("RMSprop", "Rprop", "ASGD", "Adafactor", "Muon"),
)
_SCRATCH_ELEMENTS = {"cpu": 2**16, "cuda": 2**20}
"""Enough for an update's time to be more than its launches."""


@dataclass(frozen=True)
class Update:
    optimizer: Optimizer
    members: tuple[tuple[int, torch.Tensor, View | None], ...]
    """(group number, parameter, its gradient)."""
    separable: bool
    options: tuple[dict[str, Any], ...]
    """For each group, the options that the step's Python had changed by then."""
    autocast: tuple[str, torch.dtype] | None
    stateless: bool = False


class StateSlot(NamedTuple):
    """Where one tensor of optimizer state is found. It does not exist before the first update."""

    optimizer: Optimizer
    parameter: torch.Tensor
    key: str


def is_separable(optimizer: Optimizer) -> bool:
    known = any(type(optimizer) is getattr(torch.optim, name, None) for name in _SEPARABLE)
    patch = vars(optimizer).get("step")
    unpatched = patch is None or patch.__code__.co_filename == torch.optim.lr_scheduler.__file__ if known else False
    return unpatched and not private.has_step_hooks(optimizer)


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def scratch_optimizer(kind: type[Optimizer], options: dict[str, Any], layouts: Sequence[Layout]) -> Optimizer:
    """An optimizer of this kind over new parameters, each with a gradient."""
    options = {key: value.clone() if torch.is_tensor(value) else value for key, value in options.items()}
    parameters = []
    for layout in layouts:
        order = sorted(range(len(layout.shape)), key=lambda dim: -layout.stride[dim])
        parameter = torch.empty_permuted(layout.shape, order, dtype=layout.dtype, device=layout.device).fill_(0.5)
        parameter.requires_grad_().grad = torch.full_like(parameter, 0.25)
        parameters.append(parameter)
    accepted = inspect.signature(kind).parameters
    return kind([{"params": parameters, **options}], **{key: options[key] for key in options if key in accepted})


def probe_rows(layout: Layout, probe: Callable[[Layout], list[int]]) -> list[int]:
    """The sizes that `probe` gives for this layout; from three small ones, where sizes grow evenly with the rows."""
    elements = math.prod(layout.shape)
    few = _SCRATCH_ELEMENTS[layout.device.type]
    rows = max(2, few * layout.shape[0] // elements) if elements > 16 * few else 0
    if rows:  # whole units of the allocator, so that its rounding does not look uneven
        unit_bytes = allocation_bytes(1, layout.device.type)
        rows += -rows % (unit_bytes // math.gcd(unit_bytes, elements // layout.shape[0] * layout.dtype.itemsize))
    if rows and 6 * rows < layout.shape[0]:
        one, two, three = (probe(layout._replace(shape=(n * rows, *layout.shape[1:]))) for n in (1, 2, 3))
        even = len(one) == len(two) == len(three) and all(
            a + c == 2 * b for a, b, c in zip(one, two, three, strict=True)
        )
        if even:
            return [a - (a - b) * (layout.shape[0] - rows) // rows for a, b in zip(one, two, strict=True)]
    return probe(layout)


def state_sizes(state: dict[str, Any]) -> dict[str, int]:
    """The bytes under each key of one parameter's state."""
    found = {key: [leaf for leaf in private.tree_leaves(item) if torch.is_tensor(leaf)] for key, item in state.items()}
    return {key: sum(Layout.of(t).span_bytes for t in tensors) for key, tensors in found.items() if tensors}


class _SealedState(UserDict):
    """An optimizer's state while a step is recorded. No update has run, so whatever the step read would be stale."""

    def __init__(self, state: Any, recorder: Recorder) -> None:
        self._state, self._recorder = state, recorder

    @property
    def data(self) -> Any:  # type: ignore[override]
        if is_recording():
            self._recorder.refuse("the step uses an optimizer's state itself. Use it outside the step")
        return self._state


class Updates:
    """Stands in for `step` on the given optimizers during a recording."""

    def __init__(self, recorder: Recorder, optimizers: Sequence[Optimizer]) -> None:
        self.updates: dict[int, Update] = {}
        self.slots: dict[int, StateSlot] = {}
        """By initial value."""
        self._recorder, self._builder, self._optimizers = recorder, recorder.builder, optimizers
        self._separable = {id(optimizer): is_separable(optimizer) for optimizer in optimizers}
        self._options = {id(each): list(map(options_of, each.param_groups)) for each in optimizers}
        self._state: dict[tuple[int, int], list[int]] = {}
        self._probed: dict[str, tuple[dict[str, int], bool]] = {}

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        def stray(optimizer: Optimizer, *_: object) -> None:
            if is_recording():
                name = type(optimizer).__name__
                self._recorder.refuse(f"this {name} was not passed to lowtide.optimize. Add it after the function")

        names = ("step", "state", "_opt_called")
        saved = [(vars(each), name, vars(each).get(name)) for each in self._optimizers for name in names]
        for optimizer in self._optimizers:
            vars(optimizer)["step"] = self._stand_in(optimizer)
            if "state" in vars(optimizer):
                optimizer.state = _SealedState(optimizer.state, self._recorder)  # type: ignore[assignment]
        try:
            with private.global_step_hooks(stray):
                yield
        finally:
            for attributes, name, own in saved:
                attributes.pop(name, None) if own is None else attributes.update({name: own})

    def _stand_in(self, optimizer: Optimizer) -> Callable[..., Any]:
        def step(closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
            if args or kwargs or (closure and not type(optimizer).__module__.startswith("torch.optim")):
                self._recorder.refuse("this optimizer's step takes arguments. Call it outside the planned function")
            if isinstance(optimizer, torch.optim.LBFGS):
                self._recorder.refuse(
                    "LBFGS branches on the loss. Plan its closure instead: "
                    "optimizer.step(lowtide.optimize(closure, model, optimizer))"
                )
            if type(optimizer).__module__.startswith("torch.distributed"):
                name = type(optimizer).__name__
                self._recorder.refuse(f"{name} communicates in its step. Call that outside the planned function")
            if getattr(optimizer, "found_inf", None) is not None:
                self._recorder.refuse("GradScaler skips steps by value. Call scaler.step outside the planned function")
            with torch.enable_grad():
                loss = closure() if closure else None
            kind = "cpu" if self._builder.is_assumed else self._builder.device.type
            autocast = (kind, torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None
            with self._recorder.aside(), private.unrecorded(), private.without_autocast():
                self._record(optimizer, autocast)
            vars(optimizer)["_opt_called"] = True  # what a scheduler's wrapper would have noted
            return loss

        step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
        return step

    def _record(self, optimizer: Optimizer, autocast: tuple[str, torch.dtype] | None) -> None:
        members = [
            (number, parameter, None if parameter.grad is None else self._builder.view(parameter.grad))
            for number, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        ]
        if len(optimizer.param_groups) != len(self._options[id(optimizer)]):
            raise Unsupported("the step adds a parameter group. Add it outside the step")
        options = tuple(
            {key: value for key, value in options_of(group).items() if value is not before.get(key)}
            for group, before in zip(optimizer.param_groups, self._options[id(optimizer)], strict=True)
        )
        if not all(self._is_plain(value) for changed in options for value in changed.values()):
            raise Unsupported("an optimizer's option is computed from tensors in the step. Set it outside the step")
        if not self._separable[id(optimizer)]:
            self._add(Update(optimizer, tuple(members), False, options, autocast))
            return
        for number, parameter, gradient in members:
            if gradient is not None:
                member = number, parameter, self._builder.view(parameter.grad)  # its latest version
                self._add(Update(optimizer, (member,), True, options, autocast))

    @staticmethod
    def _is_plain(value: Any) -> bool:
        return all(leaf is None or isinstance(leaf, bool | int | float | str) for leaf in private.tree_leaves(value))

    def _add(self, update: Update) -> None:
        builder, optimizer, index = self._builder, update.optimizer, len(self._builder.operators)
        reads, written, groups = [], [], []
        for number, parameter, gradient in update.members:
            if gradient is None:
                continue
            group, weights = optimizer.param_groups[number], builder.view(parameter)
            sizes, writes_gradient = self._probe(optimizer, group, weights.layout)
            state = self._state_values(optimizer, parameter, sizes, update.separable)
            written += [weights.value, *state] + [gradient.value] * (writes_gradient or not update.separable)
            reads += [
                gradient.value,
                *(builder.view(t).value for t in options_of(group).values() if torch.is_tensor(t)),
            ]
            groups.append([encode(weights), _stored_options(group)])
        if not update.separable:
            state = [builder.current[at] for at in sorted(builder.held) if builder.storages[at].role is not Role.INPUT]
            written += [value for value in state if value not in self._recorder.constants.literals]
            self._recorder.generators.draw(default_generator(torch.device("cpu")), index)
        values = tuple(dict.fromkeys(reads + written))
        first = builder.storage_of(builder.view(update.members[0][1]).value)
        self.updates[index] = replace(
            update, stateless=not any(self._state.get((id(optimizer), id(p))) for _, p, _ in update.members)
        )
        builder.operators.append(
            Operator(
                name=f"update.{index}",
                reads=values,
                writes=tuple(map(builder.next_version, dict.fromkeys(written))),
                once=True,
                random=not update.separable,
                target=UPDATE,
                phase=Phase.UPDATE,
                module=first.name.rpartition(".")[0] if update.separable else "",
                moved_bytes=sum(builder.storage_of(value).size_bytes for value in (*values, *written)),
                call={"optimizer": type(optimizer).__name__, "args": groups, "kwargs": {"separable": update.separable}},
            )
        )

    def _state_values(
        self, optimizer: Optimizer, parameter: torch.Tensor, sizes: dict[str, int], own: bool
    ) -> list[int]:
        builder, key = self._builder, (id(optimizer), id(parameter))
        if key not in self._state:
            name = builder.storage_of(builder.view(parameter).value).name
            self._state[key] = []
            for slot, size_bytes in (sizes | state_sizes(optimizer.state.get(parameter, {}))).items():
                value = builder.new_value(Storage(size_bytes, Role.OPTIMIZER_STATE, f"{name}.{slot}", own), held=True)
                if builder.is_on_host(parameter):
                    builder.on_host.add(builder.values[value])
                self.slots[value] = StateSlot(optimizer, parameter, slot)
                self._state[key].append(value)
        return [builder.current[builder.values[value]] for value in self._state[key]]

    def add_idle_state(self) -> None:
        """Count the state of parameters that this step does not update."""
        for optimizer in self._optimizers:
            for parameter, state in optimizer.state.items():
                if torch.is_tensor(parameter):
                    self._state_values(optimizer, parameter, {}, self._separable[id(optimizer)])
                    if any(self._builder.find(leaf) for leaf in private.tree_leaves(state) if torch.is_tensor(leaf)):
                        raise Unsupported("the step uses an optimizer's state itself. Use it outside the step")

    def _probe(self, optimizer: Optimizer, group: dict[str, Any], layout: Layout) -> tuple[dict[str, int], bool]:
        """The state that an update makes for such a parameter, and whether it writes to the gradient."""
        key = repr((id(optimizer), id(group), layout))
        if key not in self._probed:
            names: list[str] = []
            wrote = []

            def sizes(small: Layout) -> list[int]:
                scratch = scratch_optimizer(type(optimizer), options_of(group), [small])
                (parameter,) = scratch.param_groups[0]["params"]
                before = private.version(parameter.grad)
                scratch.step()
                wrote.append(private.version(parameter.grad) != before or bool(group.get("fused")))
                found = state_sizes(scratch.state[parameter])
                names[:] = found
                return list(found.values())

            try:
                with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                    found = probe_rows(layout, sizes)
                self._probed[key] = dict(zip(names, found, strict=True)), any(wrote)
            except Exception:
                if self._separable[id(optimizer)]:
                    raise
                self._probed[key] = {}, True  # no scratch copy can be built; the state is counted once it exists
        return self._probed[key]


def _stored_options(group: dict[str, Any]) -> dict[str, Any]:
    """The options that can choose a code path. The learning rate cannot, and a schedule must not look like news."""
    plain = {key: value for key, value in options_of(group).items() if Updates._is_plain(value) and "lr" not in key}
    return {key: encode(value) for key, value in plain.items() if not isinstance(value, dict)}
