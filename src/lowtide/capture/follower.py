"""Follows one call of a step: turns each operator that its Python issues into a node, and gives it pending results.

An operator whose results cannot be told without data runs at once, on real operands; see `at_once`.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, cast

import torch

from lowtide import private
from lowtide.capture import access, at_once, generators, trail
from lowtide.capture.at_once import Cause, Issue
from lowtide.capture.frames import calling_place, user_line
from lowtide.capture.interfaces import Executor, Use
from lowtide.capture.nodes import Issued
from lowtide.capture.paths import Form, Paths, Place
from lowtide.capture.segment import Purpose, Segment
from lowtide.capture.shapes import Aliases, Allowance, New, Operand, Rejected, Shape, Unwatched, masked, shape_of
from lowtide.capture.sizes import Sizes
from lowtide.capture.tracker import UNKNOWN, Guarding, Handling, Work, has_own_dispatch, is_plain
from lowtide.core import interrupts
from lowtide.core.errors import CaptureError
from lowtide.core.graph import Phase
from lowtide.ir import kernels, libraries, scratch, switches
from lowtide.ir.calls import KernelCall, Layout, Named
from lowtide.ir.tensors import find_operator, layout_of, name_of, tensors_in, with_flags
from lowtide.private import OpOverload

aten, own = torch.ops.aten, torch.ops.lowtide


class Follower(private.TorchDispatchMode):
    def __init__(self, paths: Paths, executor: Executor, purpose: Purpose, allowance: Allowance) -> None:
        super().__init__()
        self.paths, self.tracker, self.executor, self.purpose = paths, paths.tracker, executor, purpose
        self.busy = False
        """Whether lowtide's own code is running, not the step's."""
        self.failure: BaseException | None = None
        """What has ended the call. It is kept, since the step's own code may catch it and carry on."""
        self.phase: Phase | None = None
        """Set for operators that belong to no module."""
        self.optimizer_steps = 0
        """How many the step has begun, under `Purpose.REPLAY`."""
        self.first_states: dict[int, generators.Draw] = {}
        """Each generator that the step has drawn from, before it did."""
        self._allowance, self._thread = allowance, threading.get_ident()
        self._describe: Callable[[list[Use]], Form] | None = None
        self._described_visible = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """No compiler runs inside a step, so the handler needs no wrapper that turns it off."""
        return False

    @property
    def segment(self) -> Segment:
        return self.executor.segment

    @contextmanager
    def following(self, has_shards: bool = False) -> Iterator[None]:
        private.push_mode(self)
        self.tracker.enter(self.purpose is Purpose.RECORD, has_shards)
        private.show_to_profiler(False)  # it would read pending tensors' pointers. It sees the kernels when they run
        try:
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            private.show_to_profiler(True)
            self.tracker.leave()

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """Tensor operations in here run at once, and are not followed."""
        if self.failure is not None:
            raise self.failure
        was_busy, self.busy = self.busy, True
        try:
            with private.bare_dispatch(), private.without_torch_function():
                self.paths.visibility.take_news()
                yield
        except KeyboardInterrupt as interrupt:
            self.failure = interrupt
            raise
        finally:
            self.busy = was_busy

    def refuse(self, cause: str) -> NoReturn:
        self.failure = self.failure or CaptureError(f"{user_line()}: {cause}.")
        raise self.failure

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is own.handling.default:
            return int(self._handling(find_operator(f"{args[0].replace('::', '.')}.{args[1] or 'default'}"), args[2]))
        if func is own.locate.default:
            return self.paths.add_place(partial(self._place, args[0]))
        if threading.get_ident() != self._thread:
            return func(*args, **kwargs)
        if not self.tracker.is_compiled and (node := private.backward_with_other_bits()):
            self.refuse(
                f"{node} would round differently while lowtide follows the step in Python. Install a C++ compiler, "
                "and do not import a library that takes PyTorch's dispatch key `Fake`"
            )
        given = tensors_in(args, list(kwargs.values()))
        if private.is_composite(func, "CUDA" if any(tensor.is_cuda for tensor in given) else "CPU"):
            private.push_mode(self)  # in inference mode these arrive whole
            try:
                return private.run_composite(func, args, kwargs)
            finally:
                private.pop_mode(None)
        autocast = self._autocast(func, given)
        with self.own_work():
            result = self._handle(Issue(func, args, kwargs, autocast), given)
        interrupts.poll()
        return result

    def _handle(self, issue: Issue, given: list[torch.Tensor]) -> Any:
        func, args, kwargs = issue.func, issue.args, issue.kwargs
        if func is own.launch.default:
            return self.executor.launch()
        if func is own.issue.default:
            return self._issue_described(*args)
        if func is aten.lift_fresh.default:
            if self.purpose is Purpose.REPLAY:
                return self._literal(args[0])
            self.tracker.judge(
                [each for each in given if is_plain(each) and private.storage_of(each).resizable()], False
            )
        if func.namespace == "profiler" and str(args[0]).startswith("Optimizer.step#"):
            self.optimizer_steps += 1
        if kernels.needs_no_data(func):
            if self.purpose is Purpose.RECORD:  # so that a view's backward is charged to this module
                self._note_view()
            if func.overloadpacket is aten.set_:  # it compares the two storages' pointers
                access.expose(
                    self, [each for each in given if self._has_no_bytes(each)], f"{func} needs a tensor's memory"
                )
            if torch.Tag.inplace_view in func.tags and (number := self.tracker.find(args[0])) != UNKNOWN:
                self.tracker.forget_version(number)  # it counts as a write
            return func(*args, **kwargs)
        if self.purpose is not Purpose.REPLAY and kernels.holds_lengths(func, args, kwargs):
            self.tracker.judge([lengths := func(*args, **kwargs)], False)
            return lengths
        if self.purpose is not Purpose.REPLAY and at_once.is_trivial(self, issue):
            self.tracker.judge(tensors_in(result := func(*args, **kwargs)), False)
            return result
        return self.issue(issue)

    def _has_no_bytes(self, tensor: torch.Tensor) -> bool:
        return is_plain(tensor) and (self.tracker.status(tensor).hollow or self.tracker.in_holder(tensor) is not tensor)

    def _autocast(self, func: OpOverload, given: list[torch.Tensor]) -> Named:
        """As this kernel would find it."""
        if not kernels.heeds_autocast(func) or kernels.needs_no_data(func):
            return ()
        bits = self.tracker.autocast_bits()
        is_on = private.autocast_at_entry(func) if bits == UNKNOWN else (bool(bits & 1), bool(bits & 2))
        kinds = [kind for kind, on in zip(("cpu", "cuda"), is_on, strict=True) if on]
        if not libraries.is_foreign(func):
            kinds = [kind for kind in kinds if any(t.device.type == kind and t.is_floating_point() for t in given)]
        return tuple((kind, name_of(torch.get_autocast_dtype(kind))) for kind in kinds)

    def _handling(self, func: OpOverload, cuda: bool) -> Handling:
        if private.is_composite(func, "CUDA" if cuda else "CPU"):
            return Handling.COMPOSITE
        if func is own.issue.default:
            return Handling.DESCRIBED
        if func in at_once.LOOKS and self.purpose is not Purpose.REPLAY:
            return Handling.LOOK
        if not kernels.needs_no_data(func):
            return Handling.AUTOCAST_KERNEL if kernels.heeds_autocast(func) else Handling.KERNEL
        is_literal = func is aten.lift_fresh.default
        noted = self.purpose is Purpose.REPLAY and (is_literal or func.namespace == "profiler")
        if self.purpose is Purpose.RECORD or noted or torch.Tag.inplace_view in func.tags:
            return Handling.PYTHON
        return Handling.LITERAL if is_literal else Handling.NATIVE

    def _literal(self, tensor: torch.Tensor) -> torch.Tensor:
        """The step gets a copy, so that each replay finds the constant as it was."""
        copy = self.issue(Issue(aten.clone.default, (tensor,), {}), remember=False)
        self.segment.literals.add(self.tracker.find(tensor))
        return copy

    def issue(self, issue: Issue, remember: bool = True) -> Any:
        func, args, kwargs, given = issue.func, issue.args, issue.kwargs, issue.given
        self._require_supported(given, kwargs.get("device"))
        access.await_state(self, given)
        if func is aten.index.Tensor and (unmasked := at_once.without_masks(self, *args)):
            return self.issue(unmasked, remember=False)
        if cause := at_once.why_now(self, issue):
            return at_once.run_now(self, issue, cause)
        try:
            issued = Issued(func, *kernels.deferrable(func, args, kwargs), issue.autocast)
        except TypeError as what:
            return at_once.run_now(self, issue, Cause(f"{func} takes {what}"))
        now, table = switches.current(), self.paths.sizes
        shape = self._shape_of(issued, now)
        if isinstance(shape, Unwatched):
            with generators.noting_draws(scratch.device_of(issued.call)) as drawn:
                result = at_once.run_now(self, issue, Cause(f"{func} has not run before"))
            shape.settle(bool(drawn))
            return result
        if isinstance(shape, str):
            return at_once.run_now(self, issue, Cause(shape, exposes=isinstance(shape, Aliases)))
        self._note_devices([view.layout for view in scratch.operands(issued.call)], shape)
        if access.on_other_stream(self):
            return at_once.run_now(self, issue, Cause("the step changes CUDA's current stream"))
        visible = self.visible_among(given)
        made_bytes = sum(leaf.size_bytes for leaf in shape.leaves if isinstance(leaf, New))
        if visible and not issue.written and at_once.reads_little(self, issue, visible, made_bytes):
            return at_once.run_now(self, issue, Cause(f"{func} reads a little of what another library shares"))

        copies = {id(tensor): access.snapshot(self, tensor) for tensor in visible}
        uses = dict(zip(map(id, given), self.use([copies.get(id(tensor), tensor) for tensor in given]), strict=True))
        used = [uses[id(tensor)] for tensor in issued.operands]
        layouts = tuple([each.layout for each in used])
        segment = self.segment

        def describe() -> Form:
            return issued.form(shape, switches.changes(segment.switches, now), issue.is_random, issue.is_pure)

        setting = now, segment.setting
        sizes = table.interned(
            (shape, layouts, setting), lambda: issued.sizes(shape, layouts, setting, self.paths, describe)
        )
        form, coefficients = self.paths.forms[sizes.form], table.coefficients_id(tuple(issued.coefficients))
        codes = _in_place_of(
            given, issued.operands, [each.code + role for each, role in zip(used, form.roles, strict=True)]
        )
        remember &= not (form.random or visible) and kernels.unawaited_source(func, args, kwargs) is None
        # Another library's operator may count its writes before it makes them.
        guarding = Guarding.GUARD if libraries.is_foreign(func) else Guarding.GUARD_AND_COMPARE
        self._append(form, sizes, coefficients, shape, codes, guarding, remember)
        result = self._pending(shape.results, issued.operands)
        if form.random:
            self._draw(form, sizes, kernels.bound(func, args, kwargs).get("generator"))
        self.executor.launch()
        return tuple(result) if len(private.schema(func).returns) > 1 else result

    def _require_supported(self, given: list[torch.Tensor], device: Any) -> None:
        if subclass := next((type(tensor).__name__ for tensor in given if has_own_dispatch(tensor)), None):
            self.refuse(f"the tensor subclass {subclass} cannot be planned. Use plain tensors")
        kinds = {tensor.device.type for tensor in given} | ({torch.device(device).type} if device else set())
        if unknown := kinds - {"cpu", "cuda", "meta"}:
            self.refuse(f"the step uses the device {min(unknown)!r}. lowtide plans for the CPU and for CUDA")

    def _shape_of(self, issued: Issued, now: switches.Switches) -> Shape | str | Unwatched:
        call, known = issued.call, self.paths.sizes.shapes
        question = issued.func, masked(call.args), masked(call.kwargs), call.grad, call.autocast, now
        if (shape := known.get(question)) is None:
            found = shape_of(str(issued.func), call, now, self._allowance)
            if isinstance(found, Unwatched) and self.purpose is Purpose.RUN:
                return found
            found = found.shape if isinstance(found, Unwatched) else found
            # Later tables know a question by its answer, so no two may share one.
            shape = known[question] = replace(found) if isinstance(found, Shape) else found
        if isinstance(shape, Rejected) and self.purpose is not Purpose.RUN:
            raise RuntimeError(shape)
        return shape

    def visible_among(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """A replay has no Python that could look, and a recording runs nothing."""
        return self.paths.visibility.visible_among(tensors) if self.purpose is Purpose.RUN else []

    def use(self, tensors: list[torch.Tensor]) -> list[Use]:
        for at in () if self.purpose is Purpose.RECORD else self.tracker.unusual(tensors):
            if not self.tracker.status(tensors[at]).in_use:
                access.require_data(self, tensors[at])
        facts = [iter(self.tracker.use(tensors))] * 4
        return [
            Use(number, layout_of(tensor, origin_bytes), bool(is_base), bool(pending))
            for tensor, number, origin_bytes, is_base, pending in zip(tensors, *facts, strict=True)
        ]

    def append(self, form: Form, sizes: Sizes, used: Sequence[Use], remember: bool = False) -> None:
        """A node that is no kernel."""
        codes = [each.code + role for each, role in zip(used, form.roles, strict=True)]
        self._append(form, sizes, 0, None, codes, Guarding.GUARD_AND_COMPARE, remember)

    def _append(
        self,
        form: Form,
        sizes: Sizes,
        coefficients: int,
        shape: Shape | None,
        codes: list[int],
        guarding: Guarding,
        remember: bool,
    ) -> None:
        numbers = form.id, sizes.id, coefficients, self.paths.sizes.shape_id(form.id, shape), form.target_id
        work = Work(
            *numbers, form.make_count, +form.has_effects, Guarding.NONE if self.purpose is Purpose.RECORD else guarding
        )
        if not self.tracker.append(work, codes, remember):
            self.paths.add_place(partial(self._place, coefficients))

    def _place(self, coefficients_id: int) -> Place:
        """Where the step's Python stands."""
        coefficients = self.paths.sizes.coefficients[coefficients_id]
        if self.phase:
            return Place(self.phase, coefficients=coefficients)
        module, line = calling_place(self.segment.declared.module_paths)
        if not private.in_backward():
            return Place(Phase.FORWARD, module, line, coefficients)
        if not module:  # a view leaves no node, and belongs with the next kernel
            first, origins = private.autograd_node_number() & trail.AUTOGRAD_MASK, self.segment.origins()
            _, module, line, _ = next((origins[n] for n in range(first, first + 4) if n in origins), Place(line=line))
        return Place(Phase.BACKWARD, module, line, coefficients)

    def _note_view(self) -> None:
        if not self.phase and not private.in_backward():
            self.segment.origins().setdefault(private.autograd_node_number() & trail.AUTOGRAD_MASK, self._place(0))

    def _note_devices(self, layouts: list[Layout], shape: Shape) -> None:
        for layout in layouts + [leaf.layout for leaf in shape.leaves if isinstance(leaf, New)]:
            if layout.device != "cpu" and (index := torch.device(layout.device).index) != self.paths.gpu:
                if self.paths.gpu is not None:
                    self.refuse(f"the step uses both cuda:{self.paths.gpu} and cuda:{index}. Give each its own process")
                self.use_gpu(index)
                self.segment.stream = torch.cuda.current_stream(index)

    def use_gpu(self, index: int) -> None:
        self.paths.gpu = index
        self.tracker.follow_streams_of(index)

    def _draw(self, form: Form, sizes: Sizes, generator: torch.Generator | None) -> None:
        assert isinstance(form.call, KernelCall)
        device, position = scratch.device_of(form.call), self.segment.position
        if self.purpose is Purpose.RECORD and not (device.type == "cpu" or torch.cuda.is_available()):
            return
        generator = generator or scratch.default_generator(device)
        draw = self.segment.payloads[position] = generators.Draw(generator, generator.get_state())
        self.first_states.setdefault(private.identity(generator), draw)
        if self.purpose is not Purpose.RECORD:
            if sizes.skip is None:
                call = cast(KernelCall, self.segment.call_of(self.segment.nodes([position])[0]))
                sizes.skip = generators.skipper(form.target, call, self.tracker, self.executor.stop)
            sizes.skip(generator)

    def _pending(self, result: Any, operands: list[torch.Tensor]) -> Any:
        if isinstance(result, list):
            return [self._pending(part, operands) for part in result]
        if isinstance(result, Operand):
            return operands[result.place]
        return self.new_pending(*result) if isinstance(result, New) else result

    def new_pending(self, layout: Layout, size_bytes: int) -> torch.Tensor:
        shape, stride, offset, dtype, device, *_ = layout
        made = self.tracker.make(shape, stride, offset, size_bytes, getattr(torch, dtype), torch.device(device))
        return with_flags(made, layout)

    def issue_described(
        self, tensors: list[torch.Tensor], signature: str, describe: Callable[[list[Use]], Form], payload: object
    ) -> bool:
        """Issue an update or a collective. Equal signatures on equal tensors mean equal work.

        Returns whether one of the tensors is visible. The segment must then end before the step's Python goes on.
        """
        self._describe, self._described_visible = describe, False
        try:
            with private.below_autograd(), private.without_torch_function():
                private.entry_point(own.issue.default)(tensors, signature)
        finally:
            self._describe = None
        self.segment.payloads[self.segment.position] = payload
        return self._described_visible

    def _issue_described(self, tensors: list[torch.Tensor], signature: str) -> None:
        assert self._describe is not None and self.tracker.are_plain(tensors)
        self._note_devices(list(map(layout_of, tensors[:1])), Shape([], 0))
        if access.on_other_stream(self):
            self.refuse("an optimizer or a collective runs on another CUDA stream than the step began on")
        access.await_state(self, tensors)
        self._described_visible = bool(self.visible_among(tensors))
        used = self.use(tensors)
        facts = [each[1:] for each in used]
        form = self.paths.form(
            (signature, switches.current(), self.segment.setting, *facts), partial(self._describe, used)
        )
        self.append(form, self.paths.sizes.by_id[0], used, remember=not self._described_visible)
        self.executor.launch()


def _in_place_of(given: Sequence[torch.Tensor], operands: Sequence[torch.Tensor], codes: list[int]) -> list[int]:
    """A code for each given tensor. A kernel that is put off may do without some."""
    if len(given) == len(operands):
        return codes
    waiting = list(zip(operands, codes, strict=True))
    return [waiting.pop(0)[1] if waiting and waiting[0][0] is tensor else trail.UNUSED for tensor in given]
