"""Captures one call of a step function. Afterwards, success or not, all state is as it was."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lowtide.capture import private, trees
from lowtide.capture.builder import Builder, Outside, Unsupported, owns_storage
from lowtide.capture.calls import View
from lowtide.capture.collectives import Collective
from lowtide.capture.constants import Recipe
from lowtide.capture.frames import run_step, user_line
from lowtide.capture.generators import Draws, default_generator
from lowtide.capture.gpu import guarding_gpu
from lowtide.capture.interrupts import interrupts_deferred
from lowtide.capture.methods import guarding_data
from lowtide.capture.optimizers import StateSlot, Update, Updates
from lowtide.capture.places import Place
from lowtide.capture.recorder import Corrections, Recorder
from lowtide.capture.replicas import Replicas
from lowtide.capture.scalars import Deferred
from lowtide.capture.watch import Watch
from lowtide.core.errors import CaptureError
from lowtide.core.graph import Graph, Role

State = Sequence[nn.Module | Optimizer]


@dataclass(frozen=True)
class Argument:
    """The call's argument at this position of `trees.walk`."""

    position: int


@dataclass(frozen=True)
class Attached:
    """A result that has autograd history in eager."""

    view: View


@dataclass(frozen=True)
class Template:
    """An effect's content, where it has tensors that the step makes."""

    tree: Any


@dataclass(frozen=True)
class Recording:
    """A graph, and how it connects to the Python objects around it."""

    graph: Graph
    outside: tuple[Outside, ...]
    """The tensor behind each initial value, other than optimizer state."""
    slots: dict[int, StateSlot]
    updates: dict[int, Update]
    draws: Draws
    leaves: tuple[tuple[torch.Tensor, int | None, View | None], ...]
    """Each tensor that can have a gradient: the initial value of the one it had, and the one it ends with."""
    result: Any
    """What the step returned, with a `View` for each tensor that it made."""
    effects: tuple[tuple[Place, Any], ...]
    edits: tuple[tuple[Argument, dict[Any, Any]], ...]
    """Containers among the arguments that the step changed, and their new parts."""
    guards: tuple[Place, ...]
    facts: tuple[tuple[Recipe, torch.Tensor], ...]
    """What the step's Python learnt from the values of its inputs."""
    returned: frozenset[int]
    """The values that results, effects, edits and gradients are views of."""
    collectives: dict[int, Collective]
    trained: tuple[nn.Module, ...]
    """The DistributedDataParallel wrappers whose reducers the plan replaces."""


@interrupts_deferred()
def capture(
    function: Callable[..., Any],
    state: State,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    name: str = "",
    corrections: Corrections | None = None,
    ranks: int = 1,
    device: str = "cpu",
) -> Recording:
    """Two settings give a graph that can be planned but not run, for hardware that is not at hand.

    With `ranks` above one, plain modules are recorded as if DistributedDataParallel wrapped them, on one of that many
    ranks. With `device="cuda"`, a step whose tensors are all on the CPU is recorded as if they were on a GPU.
    """
    modules = [item for item in state if isinstance(item, nn.Module)]
    prefixes = [f"{type(module).__name__}#{at}" if len(modules) > 1 else "" for at, module in enumerate(modules)]
    paths = {
        id(part): path for m, at in zip(modules, prefixes, strict=True) for path, part in m.named_modules(prefix=at)
    }
    recorder = Recorder(paths, corrections or {}, torch.device(device))
    try:
        for module, prefix in zip(modules, prefixes, strict=True):
            _adopt(recorder, module.named_parameters(prefix), Role.PARAMETER)
            _adopt(recorder, module.named_buffers(prefix), Role.BUFFER)
        return _record(recorder, function, state, (args, kwargs), name, ranks)
    except Unsupported as cause:
        code = getattr(function, "__code__", None)
        where = f"{code.co_filename}:{code.co_firstlineno}" if code else "In the step"
        raise CaptureError(f"{where}: {cause}.") from None
    finally:  # the recorder is in reference cycles, and must not keep inputs and old gradients until a collection
        recorder.builder.outside.clear()
        recorder.leaves.clear()
        private.FakeTensorMode.cache_clear()


def _adopt(recorder: Recorder, tensors: Iterator[tuple[str, torch.Tensor]], role: Role) -> None:
    for name, tensor in tensors:
        recorder.builder.adopt(tensor, role, name, spillable=role is Role.PARAMETER)
        recorder.meet(tensor)


def _record(
    recorder: Recorder, function: Callable[..., Any], state: State, given: Any, name: str, ranks: int
) -> Recording:
    builder = recorder.builder
    optimizers = [item for item in state if isinstance(item, Optimizer)]
    for optimizer in optimizers:
        _adopt(recorder, (("", p) for group in optimizer.param_groups for p in group["params"]), Role.PARAMETER)
    stand_ins = trees.mapped(given, lambda tensor: _stand_in(recorder, tensor), torch.Tensor)
    nodes = [(item, parts) for _, item, parts in trees.walk(stand_ins)]
    for tensor, gradient, _ in list(recorder.leaves.values()):
        if gradient is not None:
            builder.adopt(gradient, Role.GRADIENT, f"{builder.storage_of(builder.view(tensor).value).name}.grad")

    updates, replicas = Updates(recorder, optimizers), Replicas(recorder, state, ranks)
    watch = Watch(lambda generator: recorder.generators.number(generator, existed=True), recorder.refuse)
    try:
        for device in {torch.device("cpu"), *(found.tensor.device for found in builder.outside.values())}:
            recorder.generators.number(default_generator(device), existed=True)
        for item in state:
            watch.places.add(item, type(item).__name__)
        passed = {id(item) for item, _ in nodes}
        for leaf, _, _ in recorder.leaves.values():
            if id(leaf) not in passed:
                watch.places.add_parameter(leaf)
        for root in (function, *(item for item, parts in nodes if parts is None)):
            watch.places.add(root, getattr(root, "__name__", type(root).__name__))
        returned = _run(
            recorder, (updates.standing_in(), recorder, replicas.standing_in()), watch, function, *stand_ins
        )
        gradients = [(leaf, old, leaf.grad) for leaf, old, _ in recorder.leaves.values() if leaf.is_leaf]
    finally:
        changes, draws = watch.changes(), recorder.generators.finish()
        _restore_leaves(recorder)
    if stuck := [place.path for place, now in changes if place.path.startswith("len(") and isinstance(now, int)]:
        raise Unsupported(f"the step changes {stuck[0]}, and that container is too large to follow. Do that outside")
    updates.add_idle_state()

    outputs = _Outputs(builder, {id(item): Argument(at) for at, (item, _) in enumerate(nodes) if torch.is_tensor(item)})
    result = outputs.template(returned)
    effects = tuple(
        (place, Template(outputs.template(now)) if _holds_fakes(builder, now) else now) for place, now in changes
    )
    edits = tuple(
        (Argument(at), outputs.template(now))
        for at, (item, parts) in enumerate(nodes)
        if parts is not None and not _same_parts(parts, now := trees.children(item) or {})
    )
    leaves = tuple(
        (
            leaf,
            None if old is None else builder.adopt(old, Role.GRADIENT).value,
            None if new is None else outputs.view(new),
        )
        for leaf, old, new in gradients
        if leaf.requires_grad or old is not None or new is not None
    )
    # A gradient that is part of a larger storage, such as a bucket, frees nothing when it is dropped.
    alone = [old for _, old, _ in gradients if old is not None and owns_storage(old)]
    dropped = {builder.values[builder.adopt(old).value] for old in alone}
    graph = builder.finish([*outputs.values, *(builder.current[storage] for storage in builder.held - dropped)], name)
    guards = tuple(watch.guards())
    outside = tuple(builder.outside.values())
    return Recording(
        graph,
        outside,
        updates.slots,
        updates.updates,
        draws,
        leaves,
        result,
        effects,
        edits,
        guards,
        tuple(recorder.constants.facts),
        frozenset(outputs.values),
        replicas.collectives.started,
        tuple(replicas.trained),
    )


def _stand_in(recorder: Recorder, tensor: torch.Tensor) -> torch.Tensor:
    """Inputs are passed as fakes, which tells libraries not to look at their values. Autograd's leaves stay real."""
    found = recorder.builder.adopt(tensor, Role.INPUT, "input")
    if not tensor.is_leaf:
        raise Unsupported("an argument carries autograd history from before the step. Detach it first")
    if tensor.requires_grad:
        recorder.meet(tensor)
        return tensor
    return found.twin.detach()


def _run(recorder: Recorder, contexts: Sequence[Any], watch: Watch, function: Any, args: tuple, kwargs: dict) -> Any:
    try:
        with ExitStack() as stack:
            torch.clear_autocast_cache()  # it must hold no real cast during the step, and no fake one afterwards
            stack.callback(torch.clear_autocast_cache)
            one_thread = torch.autograd.set_multithreading_enabled(False)
            for context in (one_thread, guarding_data(recorder), guarding_gpu(recorder), *contexts, watch.tracing()):
                stack.enter_context(context)
            returned = run_step(function, args, kwargs)
    except Exception as error:
        if recorder.refusal is not None:
            raise recorder.refusal from None
        if any(word in str(error) for word in ("Deferred", "FakeTensor", "incompatible tensor type", "data pointer")):
            line = user_line(reversed(list(traceback.walk_tb(error.__traceback__))))
            raise CaptureError(
                f"{line}: this needs real data, which a step does not have while it is recorded ({error}). "
                "Write to tensors with copy_, and return values to use them outside the step."
            ) from error
        raise
    if recorder.refusal is not None:
        raise recorder.refusal
    return returned


def _restore_leaves(recorder: Recorder) -> None:
    met = list(recorder.leaves.values())
    for tensor, gradient, _ in met:
        if tensor.is_leaf and tensor.grad is not gradient:
            tensor.grad = gradient
    private.set_versions([tensor for tensor, _, _ in met], [version for _, _, version in met])


def _same_parts(before: dict[Any, Any], now: dict[Any, Any]) -> bool:
    return before.keys() == now.keys() and all(now[key] is part for key, part in before.items())


def _holds_fakes(builder: Builder, item: Any) -> bool:
    try:
        found = (part for _, part, _ in trees.walk(item))
        return any(isinstance(part, Deferred) or (torch.is_tensor(part) and builder.knows(part)) for part in found)
    except Unsupported:  # a web of objects, such as a logger: not where a step keeps its tensors
        return False


class _Outputs:
    """Turns what outlives the step into templates, and collects the values that they need."""

    def __init__(self, builder: Builder, arguments: dict[int, Argument]) -> None:
        self.values: list[int] = []
        self._builder, self._arguments = builder, arguments

    def view(self, tensor: torch.Tensor) -> View:
        view = self._builder.view(tensor)
        self.values.append(view.value)
        return view

    def template(self, item: Any) -> Any:
        return trees.mapped(item, self._convert, (torch.Tensor, Deferred, View))

    def _convert(self, item: Any) -> Any:
        if isinstance(item, Deferred):
            return Deferred(item.function, self.template(item.operands))
        if isinstance(item, View):
            if self._builder.current[self._builder.values[item.value]] != item.value:
                raise Unsupported("a tensor is changed in place after its .item() is taken. Take it from a clone")
            self.values.append(item.value)
            return item
        return self._arguments.get(id(item)) or (self.view(item) if item.is_leaf else Attached(self.view(item)))
