"""Records what DistributedDataParallel would do around a model (Li et al., VLDB 2020), as operators of the graph.

Buffers come from the first rank before a forward. Gradients are scaled into buckets as they become ready, and each
bucket is summed over the ranks while the next one fills. A new gradient then stays in its bucket, as a view.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from lowtide.capture import private, reducer
from lowtide.capture.collectives import Collectives, same_ranks
from lowtide.capture.methods import StandIn, replaced
from lowtide.capture.recorder import Recorder
from lowtide.core.graph import ALIGNMENTS_BYTES, Phase, Role

Tensors = Sequence[torch.Tensor]


class Replicas:
    """Stands in for the wrappers among the state. With `ranks` above one, plain modules count as wrapped."""

    def __init__(self, recorder: Recorder, state: Sequence[Any], ranks: int) -> None:
        self._recorder, self._wrappers = recorder, reducer.replicas_in(state)
        group = self._wrappers[0].process_group if self._wrappers else None
        self.collectives = Collectives(recorder, group, ranks if group is None else group.size())
        self.trained: list[DistributedDataParallel] = []
        """The wrappers that a backward may have passed through. Their reducers have been dropped."""
        self._plain = [item for item in state if isinstance(item, nn.Module)] if ranks > 1 and group is None else []
        self._ranks, self._called = ranks, list[DistributedDataParallel]()
        self._reducers: dict[nn.Module, _Reducer] = {}

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        stand_ins = [
            self._in_place_of(reducer.BEFORE_FORWARD, self._before_forward),
            self._in_place_of(reducer.AFTER_FORWARD, self._after_forward),
            *self.collectives.stand_ins(),
        ]
        if self._wrappers or self._plain:
            stand_ins.append((torch.autograd, private.BACKWARD, self._backward(vars(torch.autograd)[private.BACKWARD])))
        with replaced(stand_ins), ExitStack() as self._hooks:
            for module in self._plain:
                if module.training:
                    self._broadcast(list(module.buffers()), None)
                self._expect(module, _Options(list(module.parameters()), self._ranks))
            yield

    def _in_place_of(self, name: str, recorded: Callable[..., Any]) -> StandIn:
        real = getattr(DistributedDataParallel, name)

        def method(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._recorder not in private.active_modes():
                return real(ddp, *args, **kwargs)
            with self._recorder.aside():
                return recorded(ddp, args, kwargs)

        return DistributedDataParallel, name, method

    def _before_forward(self, ddp: Any, *inputs: Any) -> Any:
        self._require_plannable(ddp)
        self._broadcast(reducer.synced_buffers(ddp), ddp.process_group)
        if not ddp.device_ids:
            return inputs
        return private.tree_map_only(torch.Tensor, lambda t: t.to(f"{ddp.device_type}:{ddp.device_ids[0]}"), inputs)

    def _after_forward(self, ddp: Any, args: tuple[Any], _: object) -> Any:
        if torch.is_grad_enabled() and ddp not in self._called:
            self._called.append(ddp)
        ddp.require_forward_param_sync = torch.is_grad_enabled() and ddp.require_backward_grad_sync
        if ddp.require_forward_param_sync:
            self._expect(ddp, _Options.of(ddp))
        return args[0]

    def _require_plannable(self, ddp: Any) -> None:
        if ddp not in self._wrappers:
            self._recorder.refuse(
                "this DistributedDataParallel was not passed to lowtide.optimize. Pass the wrapper, not its .module"
            )
        if not same_ranks(ddp.process_group, self._wrappers[0].process_group):
            self._recorder.refuse("the DistributedDataParallel models span different ranks. Give each its own step")
        if cause := reducer.unsupported(ddp):
            self._recorder.refuse(cause)

    def _backward(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def backward(*args: Any, **kwargs: Any) -> Any:
            if self._recorder not in private.active_modes() or private.in_backward():
                return real(*args, **kwargs)
            with self._recorder.aside(), private.unrecorded():
                self.trained = list(self._called)
                for ddp in self.trained:
                    reducer.drop(ddp)
            result = real(*args, **kwargs)
            for module, each in self._reducers.items():
                if each.finish() and module in self._wrappers:
                    each.expecting = False
            return result

        return backward

    def _expect(self, module: nn.Module, options: "_Options") -> None:
        if module not in self._reducers:
            self._reducers[module] = _Reducer(self._recorder, self.collectives, options)
        self._reducers[module].expect(self._hooks)

    def _broadcast(self, buffers: Tensors, group: Any) -> None:
        issue = partial(distributed.broadcast, group=group, group_src=0, async_op=True)
        with _own_work(self._recorder, Phase.FORWARD):
            for kind in dict.fromkeys(map(_kind, buffers)):
                members = [buffer for buffer in buffers if _kind(buffer) == kind]
                flat, views = _bucket(members, aligned=False)
                for view, buffer in zip(views, members, strict=True):
                    view.copy_(buffer)
                self.collectives.start("broadcast", flat, issue, group and group.group_name)
                self.collectives.wait(flat)
                for view, buffer in zip(views, members, strict=True):
                    buffer.copy_(view)


@dataclass(frozen=True)
class _Options:
    parameters: Tensors
    ranks: int
    group: Any = None
    first_bucket_bytes: int = reducer.FIRST_BUCKET_BYTES
    bucket_bytes: int = reducer.BUCKET_BYTES
    bucket_views: bool = False
    allows_unused: bool = True

    @classmethod
    def of(cls, ddp: Any) -> "_Options":
        group, most_bytes = ddp.process_group, ddp.bucket_bytes_cap
        first_bytes = reducer.FIRST_BUCKET_BYTES if ddp.bucket_bytes_cap_default else most_bytes
        flags = ddp.gradient_as_bucket_view, ddp.find_unused_parameters or ddp.static_graph
        return cls(reducer.synced_parameters(ddp), group.size(), group, first_bytes, most_bytes, *flags)


@dataclass
class _Round:
    """One backward's progress."""

    ready: set[torch.Tensor] = field(default_factory=set)
    filling: dict[object, list[torch.Tensor]] = field(default_factory=dict)
    sent: set[torch.Tensor] = field(default_factory=set)
    in_flight: tuple[torch.Tensor, Tensors, Tensors] | None = None
    """A bucket, its parameters and their views."""


class _Reducer:
    def __init__(self, recorder: Recorder, collectives: Collectives, options: _Options) -> None:
        self.expecting = False
        self._recorder, self._collectives, self._options = recorder, collectives, options
        self._numbers = {parameter: at for at, parameter in enumerate(options.parameters)}
        self._nodes: dict[torch.Tensor, object] = {}  # a hook lasts only while its node is held
        self._accumulating: set[torch.Tensor] = set()
        self._round, self._first_round = _Round(), True

    def expect(self, hooks: ExitStack) -> None:
        """The next backward is to be averaged."""
        self.expecting = True
        for parameter in self._options.parameters:
            if parameter.requires_grad and parameter not in self._nodes:
                self._nodes[parameter] = node = torch.autograd.graph.get_gradient_edge(parameter).node
                hooks.callback(node.register_prehook(partial(self._before_gradient, parameter)).remove)
                hooks.callback(node.register_hook(partial(self._on_gradient, parameter)).remove)

    def _before_gradient(self, parameter: torch.Tensor, *_: object) -> None:
        if self.expecting and parameter.grad is not None:
            self._accumulating.add(parameter)

    def _on_gradient(self, parameter: torch.Tensor, *_: object) -> None:
        if not self.expecting or parameter.grad is None:
            return
        if parameter in self._round.sent:
            self._recorder.refuse(
                f"{self._name(parameter)} gets a gradient twice in one backward under DistributedDataParallel. "
                "Checkpoint with use_reentrant=False"
            )
        if parameter not in self._round.ready:
            self._round.ready.add(parameter)
            with _own_work(self._recorder, Phase.BACKWARD):
                self._add(parameter)

    def finish(self) -> bool:
        """Called after each backward. Whether it reached this model."""
        if not self._round.ready:
            return False
        idle = [p for p in self._options.parameters if p.requires_grad and p not in self._round.ready]
        if idle and not self._options.allows_unused:
            self._recorder.refuse(
                f"{self._name(idle[0])} gets no gradient. Give DistributedDataParallel find_unused_parameters=True"
            )
        with _own_work(self._recorder, Phase.BACKWARD):
            for parameter in idle:
                if parameter.grad is not None:  # it may have one from under no_sync
                    self._accumulating.add(parameter)
                    self._add(parameter)
            for members in self._round.filling.values():
                self._send(members)
            self._receive()
        self._round, self._accumulating, self._first_round = _Round(), set(), False
        return True

    def _add(self, parameter: torch.Tensor) -> None:
        options, filling, kind = self._options, self._round.filling, _kind(parameter)
        limit_bytes = options.bucket_bytes if self._round.sent else options.first_bucket_bytes
        # Unlike DDP's, a bucket is closed before it overflows. So a large gradient is alone, and needs no second copy.
        if kind in filling and parameter.nbytes + sum(member.nbytes for member in filling[kind]) > limit_bytes:
            self._send(filling.pop(kind))
        if parameter.nbytes >= options.bucket_bytes:
            self._send([parameter])
        else:
            filling.setdefault(kind, []).append(parameter)

    def _send(self, members: list[torch.Tensor]) -> None:
        options, builder = self._options, self._recorder.builder
        gradients: list[Any] = [parameter.grad for parameter in members]
        if len(members) == 1 and gradients[0].is_contiguous():
            flat, views = (scaled := gradients[0] * (1 / options.ranks)).view(-1), [scaled]
        else:
            # A kernel may sum in another order at another alignment, so gradients get the one that DDP gives them.
            flat, views = _bucket(gradients, aligned=not options.bucket_views)
            for view, gradient in zip(views, gradients, strict=True):
                torch.mul(gradient, 1 / options.ranks, out=view)
        name = self._name(members[0]).rpartition(".")[0]
        builder.describe(builder.view(flat).value, role=Role.GRADIENT, name=name, eager_keeps=self._first_round)
        issue = partial(distributed.all_reduce, group=options.group, async_op=True)
        details = options.group and options.group.group_name, [self._numbers[parameter] for parameter in members]
        self._collectives.start("all_reduce", flat, issue, details)
        self._receive()
        self._round.sent.update(members)
        self._round.in_flight = flat, members, views

    def _receive(self) -> None:
        if self._round.in_flight:
            flat, members, views = self._round.in_flight
            self._collectives.wait(flat)
            for parameter, view in zip(members, views, strict=True):
                if parameter in self._accumulating:
                    parameter.grad.copy_(view)  # type: ignore[union-attr]
                    continue
                if not self._options.bucket_views:  # eager's peak has DDP's own gradient for as long as this one lives
                    vars(view)["stands_for"] = parameter.grad
                parameter.grad = view

    def _name(self, parameter: torch.Tensor) -> str:
        builder = self._recorder.builder
        with private.unrecorded():
            return builder.storage_of(builder.view(parameter).value).name or "a parameter"


@contextmanager
def _own_work(recorder: Recorder, phase: Phase) -> Iterator[None]:
    """Recorded, but unseen by autograd and its version counters."""
    with recorder.aside(), recorder.in_phase(phase), torch.no_grad(), private.below_autograd():
        yield


def _kind(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.device


def _bucket(tensors: Tensors, aligned: bool) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """A flat tensor, and in it a dense view like each of these."""
    first, starts = tensors[0], [0]
    unit = ALIGNMENTS_BYTES[first.device.type] // first.element_size() if aligned else 1
    for tensor in tensors:
        starts.append(starts[-1] + math.ceil(tensor.numel() / unit) * unit)
    padded = starts[-1] > sum(tensor.numel() for tensor in tensors)
    flat = (torch.zeros if padded else torch.empty)(starts[-1], dtype=first.dtype, device=first.device)
    with private.unrecorded():
        strides = [torch.empty_like(torch.empty_strided(t.shape, t.stride(), device="meta")).stride() for t in tensors]
    return flat, [flat.as_strided(t.shape, stride, at) for t, stride, at in zip(tensors, strides, starts, strict=False)]
