"""Follows one call of a step: turns each operator that its Python issues into a node, and gives it pending results.

An operator whose results cannot be told without data runs at once, on real operands; see `access`.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, Protocol, cast

import torch

from lowtide import private
from lowtide.capture import access, generators
from lowtide.capture.frames import calling_module, user_line
from lowtide.capture.nodes import Issued
from lowtide.capture.paths import Node, Paths
from lowtide.capture.segment import Purpose, Segment
from lowtide.capture.shapes import Allowance, New, Operand, Rejected, Shape, masked, shape_of
from lowtide.capture.sizes import Sizes
from lowtide.capture.tracker import UNKNOWN, Handling, has_own_dispatch, is_plain
from lowtide.core.errors import CaptureError
from lowtide.core.graph import Phase
from lowtide.ir import kernels, scratch, switches
from lowtide.ir.calls import KernelCall, Layout, View
from lowtide.ir.tensors import find_operator, layout_of, tensors_in, with_flags
from lowtide.private import OpOverload

aten, own = torch.ops.aten, torch.ops.lowtide


class Use(NamedTuple):
    number: int
    layout: Layout
    is_base: bool
    """Whether that is the layout which the storage was made with, or first used with."""


class Executor(Protocol):
    """Runs what a follower has issued."""

    segment: Segment

    def launch(self) -> None:
        """Run as much as the nodes so far allow."""

    def values_for(self, node: Node) -> Sequence[torch.Tensor]:
        """The operands of the read that was just issued. They are valid until the next launch."""

    def end_segment(self) -> None:
        """Run all that was issued, and begin a new segment."""

    def stop(self) -> None:
        """Drop the running plan and its memory. Nothing that was issued is lost."""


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
        self.shared: list[tuple[torch.Tensor, Callable[[], object]]] = []
        """Parameters and buffers that another library has a view of, and a weak reference to each view."""
        self.optimizer_steps = 0
        """How many the step has begun, under `Purpose.REPLAY`."""
        self.first_states: dict[int, generators.Draw] = {}
        """Each generator that the step has drawn from, before it did."""
        self._allowance, self._thread = allowance, threading.get_ident()
        self._first_autograd_node = private.autograd_node_number()
        self._describe: Callable[[list[View]], Node] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """No compiler runs inside a step, so the handler needs no wrapper that turns it off."""
        return False

    @property
    def segment(self) -> Segment:
        return self.executor.segment

    @contextmanager
    def following(self) -> Iterator[None]:
        private.push_mode(self)
        self.tracker.enter()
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
        if threading.get_ident() != self._thread:
            return func(*args, **kwargs)
        given = tensors_in(args, list(kwargs.values()))
        if private.is_composite(func, "CUDA" if any(tensor.is_cuda for tensor in given) else "CPU"):
            private.push_mode(self)  # in inference mode these arrive whole
            try:
                return private.run_composite(func, args, kwargs)
            finally:
                private.pop_mode(None)
        with self.own_work():
            if func is own.launch.default:
                return self._launch()
            if func is own.issue.default:
                return self._issue_described(*args)
            if func is aten.lift_fresh.default and self.purpose is Purpose.REPLAY:
                return self._literal(args[0])
            if func.namespace == "profiler" and str(args[0]).startswith("Optimizer.step#"):
                self.optimizer_steps += 1
            if kernels.needs_no_data(func):
                if self.purpose is Purpose.RECORD:  # so that a view's backward is charged to this module
                    self._locate(Node())
                if func.overloadpacket is aten.set_:  # it compares the two storages' pointers
                    pending = [tensor for tensor in given if is_plain(tensor) and self.tracker.status(tensor)[1]]
                    access.expose(self, pending, f"{func} needs a tensor's memory")
                return func(*args, **kwargs)
            if self.purpose is not Purpose.REPLAY and kernels.holds_lengths(func, args, kwargs):
                return func(*args, **kwargs)
            return self.issue(func, args, kwargs, given)

    def _handling(self, func: OpOverload, cuda: bool) -> Handling:
        if private.is_composite(func, "CUDA" if cuda else "CPU"):
            return Handling.COMPOSITE
        if not kernels.needs_no_data(func):
            return Handling.KERNEL
        noted = self.purpose is Purpose.REPLAY and (func is aten.lift_fresh.default or func.namespace == "profiler")
        if self.purpose is Purpose.RECORD or noted or func.overloadpacket is aten.set_:
            return Handling.PYTHON
        return Handling.NATIVE

    def _literal(self, tensor: torch.Tensor) -> torch.Tensor:
        """The step gets a copy, so that each replay finds the constant as it was."""
        copy = self.issue(aten.clone.default, (tensor,), {}, [tensor], remember=False)
        self.segment.literals.add(self.tracker.find(tensor))
        return copy

    def issue(
        self, func: OpOverload, args: Any, kwargs: dict[str, Any], given: list[torch.Tensor], remember: bool = True
    ) -> Any:
        if subclass := next((type(tensor).__name__ for tensor in given if has_own_dispatch(tensor)), None):
            self.refuse(f"the tensor subclass {subclass} cannot be planned. Use plain tensors")
        if func is aten.index.Tensor and (indices := access.without_masks(self, *args)):
            return self.issue(func, (args[0], indices), {}, tensors_in(args[0], indices), remember=False)
        if cause := access.why_now(self, func, args, kwargs, given):
            return access.run_now(self, func, args, kwargs, cause)
        try:
            issued = Issued(func, *kernels.deferrable(func, args, kwargs))
        except TypeError as what:
            return access.run_now(self, func, args, kwargs, f"{func} takes {what}")
        call, now, table = issued.call, switches.current(), self.paths.sizes
        question = func, masked(call.args), masked(call.kwargs), call.grad, now
        if (shape := table.shapes.get(question)) is None:
            shape = table.shapes[question] = shape_of(str(func), call, now, self._allowance)
        if isinstance(shape, Rejected) and self.purpose is not Purpose.RUN:
            raise RuntimeError(shape)
        if isinstance(shape, str):
            return access.run_now(self, func, args, kwargs, shape)
        self._note_devices([view.layout for view in scratch.operands(call)], shape)
        if access.on_other_stream(self):
            return access.run_now(self, func, args, kwargs, "the step changes CUDA's current stream")

        borrowed = [tensor for tensor in given if access.has_borrowed_memory(self, tensor)]
        copies = {id(tensor): access.snapshot(self, tensor) for tensor in borrowed}
        uses = {id(tensor): self.use(copies.get(id(tensor), tensor)) for tensor in given}
        used = [uses[id(tensor)] for tensor in issued.operands]
        layouts = tuple([each.layout for each in used])
        sizes = table.interned((shape, layouts), lambda: issued.sizes(shape, layouts, now, table))
        count, random = self.tracker.cursor()[1], kernels.is_random(func, args, kwargs)
        key = sizes.form, count, *[(each.number, each.is_base) for each in used]
        if (node := self.segment.node.children.get(key)) is None:
            changes = switches.changes(self.segment.switches, now)
            node = self.add(key, issued.node(shape, [each.number for each in used], count, changes, random))
        coefficients = repr(tuple(issued.coefficients))
        if varies := coefficients != repr(node.coefficients):
            self.segment.coefficients[node.position] = tuple(issued.coefficients)
        repeats = remember and not (varies or random or borrowed)
        self.tracker.move_to(node.id, sizes.id, table.form((sizes.form, coefficients)) if repeats else UNKNOWN)
        result = self._pending(shape.results, issued.operands)
        if random:
            self._draw(node, sizes, kernels.bound(func, args, kwargs).get("generator"))
        self._launch()
        return tuple(result) if len(private.schema(func).returns) > 1 else result

    def _launch(self) -> None:
        self.executor.launch()
        if self.shared and not self._describe:
            access.settle_shared(self)

    def use(self, tensor: torch.Tensor) -> Use:
        _, pending, held, _, hollow = self.tracker.status(tensor)
        if hollow and not (pending or held) and self.purpose is not Purpose.RECORD:
            access.require_data(self, tensor)
        number, origin_bytes, is_base = self.tracker.use(tensor)
        return Use(number, layout_of(tensor, origin_bytes), is_base)

    def add(self, key: Hashable, node: Node) -> Node:
        """A node that no call has issued here before. No known plan can then be right."""
        self.executor.stop()
        self._locate(node)
        return self.paths.add(self.segment.node, key, node)

    def _locate(self, node: Node) -> None:
        if self.phase:
            node.phase = self.phase
            return
        segment, number = self.segment, private.autograd_node_number() - self._first_autograd_node
        node.module, node.autograd_node = calling_module(segment.declared.module_paths), number
        modules = segment.flow.modules
        if private.in_backward():  # a view leaves no node, and belongs with the next kernel
            node.phase = Phase.BACKWARD
            node.module = node.module or next((modules[n] for n in range(number, number + 4) if n in modules), "")
        else:
            modules.setdefault(number, node.module)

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

    def _draw(self, node: Node, sizes: Sizes, generator: torch.Generator | None) -> None:
        assert isinstance(node.call, KernelCall)
        device = scratch.device_of(node.call)
        if self.purpose is Purpose.RECORD and not (device.type == "cpu" or torch.cuda.is_available()):
            return
        generator = generator or scratch.default_generator(device)
        draw = self.segment.payloads[node.position] = generators.Draw(generator, generator.get_state())
        self.first_states.setdefault(private.identity(generator), draw)
        if self.purpose is not Purpose.RECORD:
            if sizes.skip is None:
                self.segment.collect_sizes()
                call = cast(KernelCall, self.segment.call_of(node))
                sizes.skip = generators.skipper(node.target, call, self.tracker, self.executor.stop)
            sizes.skip(generator)

    def _pending(self, result: Any, operands: list[torch.Tensor]) -> Any:
        if isinstance(result, list):
            return [self._pending(part, operands) for part in result]
        if isinstance(result, Operand):
            return operands[result.place]
        if not isinstance(result, New):
            return result
        shape, stride, offset, dtype, device, *_ = result.layout
        made = self.tracker.make(shape, stride, offset, result.size_bytes, getattr(torch, dtype), torch.device(device))
        return with_flags(made, result.layout)

    def issue_described(
        self, tensors: list[torch.Tensor], signature: str, describe: Callable[[list[View]], Node], payload: object
    ) -> None:
        """Issue an update or a collective. Equal signatures on equal tensors mean equal work."""
        self._describe = describe
        try:
            with private.below_autograd(), private.without_torch_function():
                private.entry_point(own.issue.default)(tensors, signature)
        finally:
            self._describe = None
        self.segment.payloads[self.segment.node.position] = payload

    def _issue_described(self, tensors: list[torch.Tensor], signature: str) -> None:
        assert self._describe is not None and all(map(is_plain, tensors))
        self._note_devices(list(map(layout_of, tensors[:1])), Shape([], 0))
        if access.on_other_stream(self):
            self.refuse("an optimizer or a collective runs on another CUDA stream than the step began on")
        used = [self.use(tensor) for tensor in tensors]
        form = self.paths.sizes.form((signature, switches.current(), *[each.layout for each in used]))
        key = form, self.tracker.cursor()[1], *[(each.number, each.is_base) for each in used]
        node = self.segment.node.children.get(key) or self.add(key, self._describe([View(*u[:2]) for u in used]))
        self.tracker.move_to(node.id, 0, form)
        self.executor.launch()
