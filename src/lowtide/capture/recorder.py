"""Records every kernel that a step dispatches, below autograd and autocast, without running any.

The user's own parameters stay in place as autograd's leaves. Each is swapped for its fake twin on the way into a
kernel, so no real data is read or written.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from lowtide.capture import kernels, private
from lowtide.capture.builder import Builder, Unsupported, require_plain
from lowtide.capture.calls import GeneratorNumber, Layout, View, encode, flat_results, kernel_key
from lowtide.capture.constants import Constants
from lowtide.capture.frames import MASKING, calling_module, is_running, user_line, way_out
from lowtide.capture.generators import Generators, default_generator
from lowtide.capture.private import OpOverload
from lowtide.capture.scalars import WAY_OUT
from lowtide.core.errors import CaptureError
from lowtide.core.graph import Operator, Phase, Role, Storage

aten = torch.ops.aten
_COLLECTIVES = (
    "Call it outside the step. Only all_reduce, broadcast and reduce can be inside, "
    "in a step whose state has a DistributedDataParallel model"
)

Corrections = Mapping[str, Sequence[tuple[Layout, int] | None]]
"""By kernel key, the real layout and storage size of each result, where the fake kernel has them wrong."""


def is_recording() -> bool:
    """Whether this thread is running a step's own code for a recording."""
    return any(isinstance(mode, Recorder) for mode in private.active_modes())


class Recorder(private.TorchDispatchMode):
    def __init__(self, module_paths: Mapping[int, str], corrections: Corrections, device: torch.device) -> None:
        super().__init__()
        self.builder = Builder(device)
        self.constants = Constants(self.builder)
        self.generators = Generators()
        self.leaves: dict[int, tuple[torch.Tensor, torch.Tensor | None, int]] = {}
        """Each tensor from outside that the step has met, with the gradient and the version that it had."""
        self.refusal: CaptureError | None = None
        self._module_paths, self._corrections = module_paths, corrections
        self._node_modules: dict[int, str] = {}
        self._phase: Phase | None = None
        self._cudnn = private.cudnn_switches()

    def refuse(self, cause: str) -> NoReturn:
        """The first refusal is kept, since the step's own code may catch it and carry on down another branch."""
        self.refusal = self.refusal or CaptureError(f"{user_line()}: {cause}.{way_out()}")
        raise self.refusal

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For lowtide's own work in the middle of the step."""
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            yield
        except Unsupported as cause:
            self.refuse(str(cause))
        finally:
            sys.settrace(tracer)

    def meet(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self.leaves and not self.builder.knows(tensor):
            self.leaves[id(tensor)] = tensor, tensor.grad if tensor.is_leaf else None, private.version(tensor)

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        # In inference mode these arrive whole. A few have a kernel for one kind of device only.
        if private.is_composite(func, "CUDA" if args and getattr(args[0], "is_cuda", False) else "CPU"):
            with self:
                return private.run_composite(func, args, kwargs)
        with self.aside():
            return self._dispatch(func, args, kwargs)

    def _dispatch(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        builder = self.builder
        if "c10d" in func.namespace:
            raise Unsupported(f"the collective {func} cannot be planned. {_COLLECTIVES}")
        if func is aten.lift_fresh.default and not builder.knows(args[0]):
            self.constants.literals.add(builder.adopt(args[0], name="constant").value)
            func = aten.clone.default
        given = [item for item in flat_results([*args, *kwargs.values()]) if isinstance(item, torch.Tensor)]
        originals = {id(builder.twin(tensor)): tensor for tensor in given}
        for tensor in given:
            self.meet(tensor)
            if not tensor.is_leaf and not builder.knows(tensor):
                raise Unsupported("a tensor carries autograd history from before the step. Detach it first")
        reshapes_in_place = torch.Tag.inplace_view in func.tags
        if reshapes_in_place and not builder.knows(args[0]):
            raise Unsupported(f"{func} changes the shape of a tensor from outside the step. Use the plain form")
        args, kwargs = private.tree_map_only(torch.Tensor, builder.twin, (args, kwargs))
        if builder.device.type == "cuda" and "convolution" in str(func) and private.cudnn_switches() != self._cudnn:
            raise Unsupported("the step changes cuDNN's flags around a convolution. Set them outside the step")
        args, kwargs = kernels.blocking(func, args, kwargs)
        sizes_bytes = [builder.twin(tensor).untyped_storage().nbytes() for tensor in given]
        if kernels.draws_wide_mask(func, args):
            result = self._through_narrow_mask(func, args, kwargs)
        elif reshapes_in_place:
            result = self._run_fake(func, args, kwargs)
        else:
            try:
                parts = [self._record(func, part, kwargs) for part in kernels.split(func, args)]
            except (private.DataDependentOutputException, private.DynamicOutputShapeException):
                return self._from_constants(func, args, kwargs)
            result = parts[0] if len(parts) == 1 else (parts[0][0], *parts[1][1:])
        if sizes_bytes != [builder.twin(tensor).untyped_storage().nbytes() for tensor in given]:
            raise Unsupported(f"{func} resizes a tensor in place. Give it its final size, or leave out `out=`")
        return private.tree_map_only(torch.Tensor, lambda fake: originals.get(id(fake), fake), result)

    def _through_narrow_mask(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The same draws into one byte each. A plan can keep those, and widen them again for far less than a redraw."""
        wide, options = args[0], {"dtype": torch.bool, "device": args[0].device}
        mask = self._record(aten.empty_strided.default, (list(wide.shape), list(wide.stride())), options)
        self._record(func, (mask, *args[1:]), kwargs)
        return self._record(aten.copy_.default, (wide, mask), {})

    def _run_fake(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            with self.builder.fake_mode:
                return kernels.run_fake(func, args, kwargs)
        except private.UnsupportedOperatorException:
            raise Unsupported(
                f"{func} cannot tell its result's shape without running. Give it a fake kernel "
                "(torch.library.register_fake), or call it outside the step"
            ) from None

    def _record(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._run_fake(func, args, kwargs)
        returned = [item for item in flat_results(result) if item is not None]
        tensors = [item for item in returned if isinstance(item, torch.Tensor)]
        for tensor in tensors:
            require_plain(tensor)
        if returned and not kernels.written_names(func) and all(map(self.builder.knows, tensors)):
            self.whereabouts()  # so that a view's backward is charged to this module
            return result  # a view, or a question about shapes
        return self._add(*(kernels.without_template(func, result) or (func, args, kwargs)), result)

    def _add(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        builder, index = self.builder, len(self.builder.operators)
        read: list[View] = []
        call = {"args": self._encode(args, read), "kwargs": {k: self._encode(v, read) for k, v in kwargs.items()}}
        if kernels.reads_grad_mode(func):
            call["grad"] = torch.is_grad_enabled()
        result = self._corrected(func, call, result)
        named = kernels.bound(func, args, kwargs)
        written = [t for t in flat_results([named.get(name) for name in kernels.written_names(func)]) if t is not None]
        silent = kernels.silently_written(func, args)
        if silent and all(builder.values[builder.view(tensor).value] in builder.held for tensor in silent):
            call["first_run_only"] = list(kernels.RUNNING_STATISTICS)
            for tensor in silent:
                builder.silent_writers[builder.values[builder.view(tensor).value]].append(index)
        else:
            written += silent
        donors = {
            at: builder.view(args[at])
            for at in kernels.overwritable(func, args, builder.device)
            if torch.is_tensor(args[at])
        }
        writes = tuple(map(builder.next_version, dict.fromkeys(builder.view(tensor).value for tensor in written)))
        phase, module = self.whereabouts()
        made = self._new_values(result, Role.GRADIENT if phase is Phase.BACKWARD else Role.ACTIVATION, module)
        call["results"] = encode(made)
        new = [view for view in made if view]
        if usable := [view.value for view in donors.values() if self._can_donate(view, new, read)]:
            builder.donors[index] = usable
        foreign = func.namespace != "aten"
        random = foreign or kernels.is_random(func, args, kwargs)
        if random:
            device = next((view.layout.device for view in new + read), torch.device("cpu"))
            self.generators.number(default_generator(device), existed=True)
            self.generators.draw(named.get("generator") or default_generator(device), index)
        touched = [] if "empty" in str(func) else [view.layout for view in read + new] + list(map(Layout.of, written))
        builder.operators.append(
            Operator(
                name=f"{func.overloadpacket.__name__}.{index}",
                reads=tuple(dict.fromkeys(view.value for view in read)),
                makes=tuple(view.value for view in new),
                writes=writes,
                once=foreign or any(builder.values[old] in builder.held for old, _ in writes),
                random=random,
                target=str(func),
                phase=phase,
                module=module,
                flops=kernels.flops(func, args, kwargs, result),
                moved_bytes=sum(layout.span_bytes for layout in touched),
                call=call,
            )
        )
        return result

    def _encode(self, item: Any, read: list[View]) -> Any:
        if isinstance(item, list | tuple):
            return [self._encode(part, read) for part in item]
        if isinstance(item, torch.Tensor):
            read.append(item := self.builder.view(item))
        elif isinstance(item, torch.Generator):
            item = GeneratorNumber(self.generators.number(item))
        try:
            return encode(item)
        except TypeError as what:
            raise Unsupported(f"an operator takes {what}, which cannot be stored. Call it outside the step") from None

    def _corrected(self, func: OpOverload, call: dict[str, Any], result: Any) -> Any:
        real = self._corrections.get(kernel_key(str(func), call)) if self._corrections else None
        if real is None:
            return result
        pairs = zip(real, flat_results(result), strict=True)
        fakes = [fake if found is None else self._as_measured(*found) for found, fake in pairs]
        return fakes[0] if isinstance(result, torch.Tensor) else type(result)(fakes)

    def _as_measured(self, layout: Layout, size_bytes: int) -> torch.Tensor:
        """Another rank may have measured it, on its own GPU."""
        here = layout._replace(device=self.builder.device) if layout.device.type == "cuda" else layout
        return self.builder.fake(here, size_bytes)

    def _new_values(self, result: Any, role: Role, name: str) -> list[View | None]:
        made: list[View | None] = []
        for item in flat_results(result):
            if isinstance(item, torch.Tensor) and not self.builder.knows(item):
                item.constant = None  # type: ignore[attr-defined]
                self.builder.track(item, Storage(item.untyped_storage().nbytes(), role, name))
                made.append(self.builder.view(item))
            else:
                made.append(None)
        return made

    def _can_donate(self, donor: View, made: list[View], read: list[View]) -> bool:
        builder = self.builder
        home, heir = (builder.values[view.value] for view in (donor, made[0]))
        same_size = builder.storages[home].size_bytes == builder.storages[heir].size_bytes
        same_layout = all(view.layout == made[0].layout for view in read if view.value == donor.value)
        return same_size and same_layout and home not in builder.held

    @contextmanager
    def in_phase(self, phase: Phase) -> Iterator[None]:
        """For operators that belong to no module."""
        self._phase = phase
        try:
            yield
        finally:
            self._phase = None

    def whereabouts(self) -> tuple[Phase, str]:
        if self._phase:
            return self._phase, ""
        node, module = private.autograd_node_number(), calling_module(self._module_paths)
        if private.in_backward():
            return Phase.BACKWARD, module or self._node_modules.get(node, "")
        self._node_modules.setdefault(node, module)
        return Phase.FORWARD, module

    def _from_constants(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def real(tensor: torch.Tensor) -> torch.Tensor:
            found = self.constants.evaluate(self.builder.view(tensor), from_inputs=is_running(MASKING))
            if found is None and torch.Tag.dynamic_output_shape in func.tags:
                raise Unsupported(
                    f"the shape of the result of {func} depends on tensor values, so its memory cannot be planned. "
                    "Use a fixed shape with a mask (torch.where, masked_fill, ignore_index)"
                )
            if found is None:
                raise Unsupported(f"Python needs a tensor's value here, and a plan cannot replay that. {WAY_OUT}")
            return found

        args, kwargs = private.tree_map_only(torch.Tensor, real, (args, kwargs))
        lift = aten.lift_fresh.default
        return private.tree_map_only(torch.Tensor, lambda t: self._dispatch(lift, (t,), {}), func(*args, **kwargs))
