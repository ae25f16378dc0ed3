"""Follows one call of a step: turns each operator that its Python issues into a node, and gives it pending results.

An operator whose results cannot be told without data runs at once, on real operands; see `access`.
"""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn, Protocol

import torch

from lowtide import private
from lowtide.capture import access, generators
from lowtide.capture.frames import calling_module, user_line
from lowtide.capture.paths import Node, Paths
from lowtide.capture.segment import Purpose, Segment
from lowtide.capture.shapes import Allowance, New, Operand, Rejected, Shape, masked, shape_of
from lowtide.capture.tracker import Handling, has_own_dispatch, is_plain
from lowtide.core.errors import CaptureError
from lowtide.core.graph import Phase
from lowtide.ir import kernels, scratch, switches
from lowtide.ir.calls import KernelCall, Layout, Number, View, leaves, views, with_views
from lowtide.ir.tensors import constant_of, find_operator, layout_of, tensors_in, with_flags
from lowtide.private import OpOverload

aten, own = torch.ops.aten, torch.ops.lowtide
FirstUses = list[tuple[int, Layout]]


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
        try:
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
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
                return self.executor.launch()
            if func is own.issue.default:
                return self._issue_described(*args)
            if func is aten.lift_fresh.default and self.purpose is not Purpose.RUN:
                return self._literal(args[0])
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
        literal = func is aten.lift_fresh.default and self.purpose is Purpose.REPLAY
        if self.purpose is Purpose.RECORD or literal or func.overloadpacket is aten.set_:
            return Handling.PYTHON
        return Handling.NATIVE

    def _literal(self, tensor: torch.Tensor) -> torch.Tensor:
        """The step gets a copy, so that the constant itself is never written."""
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
        kept_args, kept_kwargs = kernels.deferrable(func, args, kwargs)
        operands: list[torch.Tensor] = []
        try:
            call = _call_of(func, kept_args, kept_kwargs, operands)
        except TypeError as what:
            return access.run_now(self, func, args, kwargs, f"{func} takes {what}")
        now = switches.current()
        shape = shape_of(str(func), call, now, self._allowance)
        if isinstance(shape, Rejected) and self.purpose is not Purpose.RUN:
            raise RuntimeError(shape)
        if isinstance(shape, str):
            return access.run_now(self, func, args, kwargs, shape)
        self._note_devices([view.layout for view in scratch.operands(call)], shape)
        if access.on_other_stream(self):
            return access.run_now(self, func, args, kwargs, "the step changes CUDA's current stream")

        first_uses: FirstUses = []
        borrowed = [tensor for tensor in given if access.has_borrowed_memory(self, tensor)]
        copies = {id(tensor): access.snapshot(self, tensor) for tensor in borrowed}
        used = {id(tensor): self.use(copies.get(id(tensor), tensor), first_uses) for tensor in given}
        call = with_views(call, lambda view: used[id(operands[view.value])])
        count = self.tracker.cursor()[1]
        key = func, count, masked(call.args), masked(call.kwargs), call.grad, now, tuple(first_uses)
        random = kernels.is_random(func, args, kwargs)
        node = self.segment.node.children.get(key) or self.add(
            key, self._kernel_node(func, call, shape, count, now, random), first_uses
        )
        coefficients = tuple(number.value for number in leaves((call.args, call.kwargs), Number))
        if varies := repr(coefficients) != repr(node.coefficients):
            self.segment.coefficients[node.position] = coefficients
        if random:
            self._draw(node, kernels.bound(func, args, kwargs).get("generator"))
        self.tracker.move_to(node.id, node.position, remember and not (varies or random or borrowed))
        result = self._pending(shape.results, operands)
        self.executor.launch()
        return tuple(result) if len(private.schema(func).returns) > 1 else result

    def use(self, tensor: torch.Tensor, first_uses: FirstUses) -> View:
        number, origin_bytes, first = self.tracker.use(tensor)
        view = View(number, layout_of(tensor, origin_bytes))
        if first:
            first_uses.append(view)
            if self.purpose is not Purpose.RECORD and self.tracker.status(tensor)[4]:
                access.require_data(self, tensor)
        return view

    def add(self, key: Hashable, node: Node, first_uses: FirstUses) -> Node:
        """A node that no call has issued here before. No known plan can then be right."""
        self.executor.stop()
        node.first_uses = tuple(first_uses)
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

    def _kernel_node(
        self, func: OpOverload, call: KernelCall, shape: Shape, count: int, now: switches.Switches, random: bool
    ) -> Node:
        new = [leaf for leaf in shape.leaves if isinstance(leaf, New)]
        numbers = iter(range(count, count + len(new)))
        results = tuple(View(next(numbers), leaf.layout) if isinstance(leaf, New) else None for leaf in shape.leaves)
        named, read = kernels.bound(func, call.args, dict(call.kwargs)), scratch.operands(call)
        written = [view for name in kernels.written_names(func) for view in views(named.get(name))]
        touched = [] if "empty" in str(func) else [*read, *written, *filter(None, results)]
        return Node(
            target=sys.intern(str(func)),
            call=replace(call, results=results, switches=switches.changes(self.segment.switches, now)),
            reads=tuple(dict.fromkeys(view.value for view in read)),
            writes=tuple(dict.fromkeys(view.value for view in written)),
            statistics=tuple(view.value for view in kernels.silently_written(func, call.args)),
            makes=tuple((count + at, leaf.size_bytes) for at, leaf in enumerate(new)),
            random=random,
            has_effects=not kernels.is_pure(func),
            flops=shape.flops,
            moved_bytes=sum(each.layout.span_bytes for each in touched),
            coefficients=tuple(number.value for number in leaves((call.args, call.kwargs), Number)),
        )

    def _draw(self, node: Node, generator: torch.Generator | None) -> None:
        assert isinstance(node.call, KernelCall)
        device = scratch.device_of(node.call)
        if self.purpose is Purpose.RECORD and not (device.type == "cpu" or torch.cuda.is_available()):
            return
        generator = generator or scratch.default_generator(device)
        draw = self.segment.payloads[node.position] = generators.Draw(generator, generator.get_state())
        self.first_states.setdefault(private.identity(generator), draw)
        if self.purpose is not Purpose.RECORD:
            node.skip = node.skip or generators.skipper(node.target, node.call, self.tracker, self.executor.stop)
            node.skip(generator)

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
        first_uses: FirstUses = []
        used = [self.use(tensor, first_uses) for tensor in tensors]
        key = signature, self.tracker.cursor()[1], tuple(used), switches.current(), tuple(first_uses)
        node = self.segment.node.children.get(key) or self.add(key, self._describe(used), first_uses)
        self.tracker.move_to(node.id, node.position, True)
        self.executor.launch()


def _call_of(func: OpOverload, args: Any, kwargs: dict[str, Any], operands: list[torch.Tensor]) -> KernelCall:
    """Each tensor is added to `operands`, and becomes a view of its index there."""
    varying, numbers = kernels.coefficient_names(func), list[Any]()
    names = kernels.argument_names(func)
    plain = [_plain(item, name in varying, operands, numbers) for name, item in zip(names, args, strict=False)]
    named = [(name, _plain(item, name in varying, operands, numbers)) for name, item in kwargs.items()]
    return KernelCall(tuple(plain), tuple(named), grad=kernels.reads_grad_mode(func) and torch.is_grad_enabled())


def _plain(item: Any, varies: bool, operands: list[torch.Tensor], numbers: list[Any]) -> Any:
    if isinstance(item, torch.Tensor):
        operands.append(item)
        return View(len(operands) - 1, layout_of(item)._replace(offset=0))
    if isinstance(item, list | tuple):
        return tuple([_plain(part, varies, operands, numbers) for part in item])
    if varies and type(item) in (int, float, complex):
        numbers.append(item)
        return Number(item, len(numbers) - 1)
    return constant_of(item)
