"""`static=True`: repeats the work of one recorded call on new tensors, without the step's Python."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowtide import private
from lowtide.capture import trees
from lowtide.capture.generators import Draw
from lowtide.capture.optimizers import Update, entries_of
from lowtide.capture.paths import Form
from lowtide.capture.residence import count_at_home
from lowtide.capture.segment import Segment
from lowtide.capture.state import innermost, state_of
from lowtide.capture.tracker import has_data, is_plain
from lowtide.core.errors import CaptureError
from lowtide.ir.calls import Layout, View
from lowtide.ir.optimizers import code_path, deciding_options, is_separable, options_of
from lowtide.ir.tensors import layout_of, start_bytes_of, tensor_in
from lowtide.runtime.execution import Execution
from lowtide.runtime.graphed import Graphed
from lowtide.runtime.program import Program

_PLAIN_WRAPPERS = "AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"
START = 0
"""As where a draw begins: the generator's state at the start of the call."""


class Arguments:
    """One call's tensors, and all else that decides its work."""

    def __init__(self, execution: Execution, args: Any, kwargs: Any) -> None:
        declared, segment = execution.declared, execution.segment
        items = list(trees.walk((args, kwargs)))
        given = [item for _, item, _ in items if isinstance(item, torch.Tensor)]
        self.leaves = [
            *declared.tensors[: declared.parameter_count],
            *(t for t in given if t.requires_grad and t.is_leaf),
        ]
        others = range(declared.parameter_count, len(self.leaves))
        self.gradient_owners = segment.gradient_owners + [at for at in others if self.leaves[at].grad is not None]
        gradients = [self.leaves[at].grad for at in self.gradient_owners]
        self.tensors: list[Any] = [*declared.tensors, *gradients, *given]
        tracker = segment.tracker
        usual = self.tensors if tracker.are_plain(self.tensors) else list(filter(is_plain, self.tensors))
        unusual = (
            [(at, t.shape, t.dtype, t.device) for at, t in enumerate(self.tensors) if not is_plain(t)]
            if usual is not self.tensors
            else ()
        )
        layouts = private.TensorBase.numpy(tracker.layouts_key(usual)).tobytes(), *unusual, *map(type, self.tensors)
        plain = [
            (path, type(item) if parts is not None else trees.fingerprint(item))
            for path, item, parts in items
            if not isinstance(item, torch.Tensor)
        ]
        groups = [
            (
                code_path(deciding_options(group)),
                len(group["params"]),
                *(id(v) for v in group.values() if torch.is_tensor(v)),
            )
            for optimizer in declared.optimizers
            for group in optimizer.param_groups
        ]
        training = [module.training for module in declared.modules]
        self.key: Hashable = (
            int(segment.trail.codes[0]),
            *layouts,
            *plain,
            *groups,
            *training,
            *map(id, declared.tensors),
        )

    def let_go(self) -> None:
        """Before the step's Python runs, since it may drop gradients to make room."""
        self.weak = [weakref.ref(tensor) for tensor in self.tensors]
        plain = [(at, tensor) for at, tensor in enumerate(self.tensors) if is_plain(tensor)]
        self._firsts = {private.storage_address(t): (at, layout_of(t)) for at, t in reversed(plain)}
        self.tensors = []

    def first_in(self, base: torch.Tensor) -> tuple[int, Layout] | None:
        """The index and layout of the first tensor of the call that shares this one's storage."""
        return self._firsts.get(private.storage_address(base))


def modes() -> Hashable:
    autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *autocast


@dataclass(frozen=True)
class _Source:
    """A storage from outside: the tensor of the call that it is in, and the tensor that the program expects."""

    index: int
    layout: Layout
    shift_bytes: int


@dataclass(frozen=True, slots=True)
class _Given:
    index: int


class Replay:
    """Made while the recorded call's results are still pending."""

    def __init__(
        self, execution: Execution, arguments: Arguments, program: Program, result: Any, replicas: Sequence[Any]
    ) -> None:
        self._forward_syncs = [(ddp, ddp.require_forward_param_sync) for ddp in replicas]
        segment, self.program = execution.segment, program
        outside = segment.collect_outside()
        self._sources: dict[int, _Source] = {}
        self._constants: dict[int, torch.Tensor] = {}
        for number, base in outside.items():
            if found := arguments.first_in(segment.tracker.in_owner(base)):
                index, first = found
                layout, shift_bytes = layout_of(base)._replace(offset=0), start_bytes_of(base) - first.start_bytes
                self._sources[number] = _Source(index, layout, shift_bytes)
            elif number in program.table.taken:  # not optimizer state
                self._constants[number] = base
        self._written = [self._sources[n].index for n in segment.flow.written() if n in self._sources]
        self._state_count, self._home_count = execution.declared.state_count(), count_at_home(execution.declared)
        self._trail, self._table = segment.trail.copy(), weakref.ref(segment.paths.sizes)
        self._sizes: list[Any] = list(segment.collect_sizes())
        self._sizes_bytes = segment.sizes_bytes()
        self._graphed = Graphed(program, execution.budget_bytes, segment.flow.written())
        self._given = {id(each()): _Given(at) for at, each in enumerate(arguments.weak) if each() is not None}
        self._segment: Segment | None = segment
        self._result = trees.mapped(result, self._template, torch.Tensor)
        self._gradients = [None if leaf.grad is None else self._template(leaf.grad) for leaf in arguments.leaves]
        self._segment = None
        left = (*self._gradients, *(item for _, item, _ in trees.walk(self._result)))
        self._returned = {each.index for each in left if isinstance(each, _Given)}
        self._new_gradients = [(at, each) for at, each in enumerate(self._gradients) if isinstance(each, View)]
        self._payloads = {
            at: _kept(payload, program.form_at(at))
            for at, payload in segment.payloads.items()
            if not isinstance(payload, Draw)
        }
        self._draws, self._final_states = _draw_chain(
            segment, [*execution.follower.first_states.values(), *execution.checkpoint.draws]
        )

    @staticmethod
    def is_possible(execution: Execution) -> bool:
        """Not if the step gives a module or an optimizer new tensors, or has an optimizer whose Python may count."""
        own = [each for each in execution.declared.optimizers if not _only_passes_on(each)]
        known = all(map(is_separable, own)) and execution.follower.optimizer_steps <= execution.updates.count
        return known and not execution.checkpoint.has_rebound_tensors()

    def _template(self, tensor: torch.Tensor) -> Any:
        assert self._segment is not None
        if id(tensor) in self._given:
            return self._given[id(tensor)]
        number, pending, held, *_ = self._segment.tracker.status(tensor) if is_plain(tensor) else (0, False, False)
        if pending or (held and number in self._sources):
            return View(number, layout_of(tensor, start_bytes_of(self._segment.outside[number]) if held else 0))
        return tensor

    def suits(self, execution: Execution) -> bool:
        """Its trail means nothing once the table of sizes has been forgotten."""
        counts = zip(execution.declared.state_count(), self._state_count, strict=True)
        is_alike = all(now <= was for now, was in counts) and self._home_count == count_at_home(execution.declared)
        return is_alike and self._table() is execution.segment.paths.sizes

    def __call__(self, execution: Execution, arguments: Arguments) -> Any:
        segment, tensors = execution.segment, arguments.tensors
        segment.outside.update(self._constants)
        for number, source in self._sources.items():
            segment.outside[number] = _view(tensors[source.index], source)
        segment.repeat(self._trail)
        for at, payload in self._payloads.items():
            segment.payloads[at] = _afresh(*payload) if isinstance(payload, tuple) else payload
        self._draw(execution)
        torch.autograd.graph.increment_version([tensors[at] for at in self._written])
        for at in arguments.gradient_owners:
            if not isinstance(self._gradients[at], _Given):
                arguments.leaves[at].grad = None
        given = {at: tensors[at] for at in self._returned}
        tensors.clear()  # so that a dropped gradient is really freed
        outputs = execution.replay(self.program, self._sizes_bytes, self._graphed)
        for ddp, syncs in self._forward_syncs:
            ddp.require_forward_param_sync = syncs

        def filled(item: View | _Given) -> torch.Tensor:
            if isinstance(item, _Given):
                return given[item.index]
            base = outputs[item.value] if item.value in outputs else segment.outside[item.value]
            return tensor_in(
                private.storage_of(base), item.layout, 0 if item.value in outputs else start_bytes_of(base)
            )

        for at, gradient in self._new_gradients:
            arguments.leaves[at].grad = filled(gradient)
        return trees.mapped(self._result, filled, (View, _Given))

    def _draw(self, execution: Execution) -> None:
        states: dict[tuple[int, int], torch.Tensor] = {}

        def state_at(generator: torch.Generator, origin: int | torch.Tensor) -> torch.Tensor:
            return origin if isinstance(origin, torch.Tensor) else states[private.identity(generator), origin]

        for generator, _ in self._final_states:
            states[key := private.identity(generator), START] = generator.get_state()
            execution.follower.first_states[key] = Draw(generator, states[key, START])
        for position, generator, origin in self._draws:
            execution.segment.payloads[position] = Draw(generator, state := state_at(generator, origin))
            generator.set_state(state)
            self._sizes[position].skip(generator)
            states[private.identity(generator), position] = generator.get_state()
        for generator, origin in self._final_states:
            generator.set_state(state_at(generator, origin))


def _only_passes_on(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is a framework's wrapper. Another, such as Lookahead, may count its steps."""
    is_wrapper = len(innermost([optimizer])) > 1
    return is_wrapper and any(kind.__name__ in _PLAIN_WRAPPERS for kind in type(optimizer).__mro__[:2])


def require_apart(segment: Segment) -> None:
    """A replay takes no copies, so it cannot order a write against a read of the same memory in another storage."""
    storages = {number: private.storage_of(tensor) for number, tensor in segment.collect_outside().items()}
    spans = [(s.data_ptr(), s.data_ptr() + s.nbytes(), n) for n, s in storages.items() if has_data(s) and s.nbytes()]
    written = [span for span in spans if segment.flow.written_at[span[2]] and not storages[span[2]].resizable()]
    shared = [span for span in spans if not storages[span[2]].resizable()]
    if any(one is not other and one[0] < other[1] and other[0] < one[1] for one in written for other in shared):
        raise CaptureError(
            "the step writes to a tensor that shares its memory with another one through NumPy or DLPack, and "
            "static=True cannot repeat that. Leave `static` out"
        )


def _view(tensor: torch.Tensor, source: _Source) -> torch.Tensor:
    """A program makes its own views, which count from this tensor's first element."""
    if not source.shift_bytes:
        return tensor.data
    return tensor_in(private.storage_of(tensor), source.layout, start_bytes_of(tensor) + source.shift_bytes)


def _kept(payload: Any, form: Form) -> Any:
    if not isinstance(payload, Update):
        return payload
    place = next(at for at, group in enumerate(payload.optimizer.param_groups) if group is payload.group)
    return replace(payload, states=(), promises=None), place, list(map(bool, form.state))


def _afresh(update: Update, place: int, stateful: list[bool]) -> Update:
    group, state = update.optimizer.param_groups[place], state_of(update.optimizer)
    members = zip(update.parameters, entries_of(update.optimizer, update.parameters), stateful, strict=True)
    states = [entry or state[parameter] if needs_state else {} for parameter, entry, needs_state in members]
    return replace(update, group=group, options=options_of(group), states=states)


def _draw_chain(segment: Segment, first_states: Sequence[Draw]) -> tuple[list[Any], list[Any]]:
    """Where each draw begins, and where each generator ends: at the start, after a draw, or in a state set outright.

    Checkpointing, for one, sets a generator back to repeat its draws.
    """
    origins: dict[tuple[int, bytes], int] = {}
    generators: dict[int, torch.Generator] = {}

    def key(generator: torch.Generator, state: torch.Tensor) -> tuple[int, bytes]:
        return private.identity(generator), bytes(state.tolist())

    for draw in reversed(first_states):
        if private.identity(draw.generator) not in generators:
            generators[private.identity(draw.generator)] = draw.generator
            origins[key(draw.generator, draw.state)] = START
    draws = []
    for position, draw in segment.payloads.items():
        if isinstance(draw, Draw):
            draws.append((position, draw.generator, origins.get(key(draw.generator, draw.state), draw.state)))
            (twin := torch.Generator(draw.generator.device)).set_state(draw.state)
            segment.collect_sizes()[position].skip(twin)  # type: ignore[misc]
            origins.setdefault(key(draw.generator, twin.get_state()), position)
    finals = [(each, origins.get(key(each, each.get_state()), each.get_state())) for each in generators.values()]
    return draws, finals
