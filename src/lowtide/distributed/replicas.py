"""Issues what DistributedDataParallel would do around a model (Li et al., VLDB 2020), as part of the step.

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

from lowtide import private
from lowtide.capture.call import FollowedCall
from lowtide.capture.follower import Follower
from lowtide.capture.paths import Bucket
from lowtide.capture.segment import Purpose
from lowtide.core.graph import ALIGNMENTS_BYTES, Phase
from lowtide.distributed import reducer
from lowtide.distributed.collectives import Collectives, same_ranks, unseen_by_autograd

Tensors = Sequence[torch.Tensor]
_IN_BUCKET = "_lowtide_in_bucket"
"""Marks a gradient that DDP would have left as a view of its bucket."""


class Replicas:
    """Stands in for the wrappers among the state during one call. With `ranks` above one, `plain` modules count too."""

    def __init__(self, call: FollowedCall, plain: Sequence[nn.Module] = (), ranks: int = 1) -> None:
        wrappers = call.declared.modules_of(DistributedDataParallel)
        self._call, self._follower, self._wrappers = call, (follower := call.follower), wrappers
        self._collectives = Collectives(follower, wrappers[0].process_group.size() if wrappers else ranks)
        self._plain = plain if ranks > 1 and not wrappers else ()
        self._ranks = ranks
        self._reducers: dict[nn.Module, _Reducer] = {}

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        with ExitStack() as self._hooks:
            for module in self._plain:
                if module.training:
                    self._broadcast(list(module.buffers()), None)
                self._expect(module, _Options(list(module.parameters()), self._ranks))
            yield

    def before_forward(self, _: object, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        follower = self._follower
        with follower.own_work():
            self._require_plannable(ddp)
            if torch.is_grad_enabled() and not reducer.is_dropped(ddp):
                if ddp.process_group.size() > 2:
                    reducer.regroup_if_due(ddp)
                # It holds the nodes that add up gradients, and those are tied to the stream that it was built on.
                reducer.drop(ddp)
                self._call.checkpoint.accept(ddp, reducer.PARTS)
            buffers = reducer.synced_buffers(ddp)
            unused = follower.purpose is Purpose.RUN and not any(follower.tracker.status(b).in_use for b in buffers)
            if buffers and unused and not follower.segment.communicates:
                self._call.before_writing(buffers)
                reducer.broadcast_buffers(ddp)  # at once, so that the plan can start before the Python has ended
                buffers = []
        self._broadcast(buffers, ddp.process_group)
        if not ddp.device_ids:
            return args, kwargs
        place = f"{ddp.device_type}:{ddp.device_ids[0]}"
        return private.tree_map_only(torch.Tensor, lambda tensor: tensor.to(place), (args, kwargs))

    def after_forward(self, _: object, ddp: Any, output: Any) -> Any:
        ddp.require_forward_param_sync = torch.is_grad_enabled() and ddp.require_backward_grad_sync
        if ddp.require_forward_param_sync:
            with self._follower.own_work():
                options = _Options.of(ddp)
            self._expect(ddp, options)
        return output

    def _require_plannable(self, ddp: Any) -> None:
        if ddp not in self._wrappers:
            self._follower.refuse(
                "this DistributedDataParallel was not passed to lowtide.optimize. Pass the wrapper, not its .module"
            )
        if not same_ranks(ddp.process_group, self._wrappers[0].process_group):
            self._follower.refuse("the DistributedDataParallel models span different ranks. Give each its own step")
        if cause := reducer.unsupported(ddp):
            self._follower.refuse(cause)

    def backward(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._reducers or private.in_backward():
            return real(*args, **kwargs)
        result = real(*args, **kwargs)
        for module, each in self._reducers.items():
            if each.finish() and module in self._wrappers:
                each.expecting = False
        return result

    def _expect(self, module: nn.Module, options: "_Options") -> None:
        if module not in self._reducers:
            self._reducers[module] = _Reducer(self._follower, self._collectives, options)
        self._reducers[module].expect(self._hooks)

    def _broadcast(self, buffers: Tensors, group: Any) -> None:
        issue = partial(distributed.broadcast, group=group, group_src=0, async_op=True)
        with unseen_by_autograd(self._follower, Phase.FORWARD):
            for kind in dict.fromkeys(map(_kind, buffers)):
                members = [buffer for buffer in buffers if _kind(buffer) == kind]
                flat, views = _bucket(members, aligned=False)
                for view, buffer in zip(views, members, strict=True):
                    view.copy_(buffer)
                self._collectives.start("broadcast", flat, issue, group and group.group_name)
                self._collectives.wait(flat)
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
    exact_for: Any = None
    """The wrapper, if it has so many ranks that only its own buckets give its bits."""

    @classmethod
    def of(cls, ddp: Any) -> "_Options":
        group, most_bytes = ddp.process_group, ddp.bucket_bytes_cap
        first_bytes = reducer.FIRST_BUCKET_BYTES if ddp.bucket_bytes_cap_default else most_bytes
        flags = ddp.gradient_as_bucket_view, ddp.find_unused_parameters or ddp.static_graph
        return cls(
            reducer.synced_parameters(ddp),
            group.size(),
            group,
            first_bytes,
            most_bytes,
            *flags,
            ddp if group.size() > 2 else None,
        )


@dataclass
class _Round:
    """One backward's progress."""

    ready: dict[torch.Tensor, None] = field(default_factory=dict)
    """In order."""
    buckets_sent: int = 0
    filling: dict[object, list[torch.Tensor]] = field(default_factory=dict)
    sent: set[torch.Tensor] = field(default_factory=set)
    in_flight: tuple[torch.Tensor, Tensors, Tensors] | None = None
    """A bucket, its parameters and their views."""


class _Reducer:
    def __init__(self, follower: Follower, collectives: Collectives, options: _Options) -> None:
        self.expecting = False
        self._follower, self._collectives, self._options = follower, collectives, options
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
            self._follower.refuse(
                f"{self._name(parameter)} gets a gradient twice in one backward under DistributedDataParallel. "
                "Checkpoint with use_reentrant=False"
            )
        if parameter not in self._round.ready:
            self._round.ready[parameter] = None
            with unseen_by_autograd(self._follower, Phase.BACKWARD):
                self._add(parameter)

    def finish(self) -> bool:
        """Called after each backward. Whether it reached this model."""
        if not self._round.ready:
            return False
        idle = [p for p in self._options.parameters if p.requires_grad and p not in self._round.ready]
        if idle and not self._options.allows_unused:
            self._follower.refuse(
                f"{self._name(idle[0])} gets no gradient. Give DistributedDataParallel find_unused_parameters=True"
            )
        with unseen_by_autograd(self._follower, Phase.BACKWARD):
            for parameter in idle:
                if parameter.grad is not None:  # it may have one from under no_sync
                    self._accumulating.add(parameter)
                    self._add(parameter)
            if self._options.exact_for:
                self._send_like_ddp(everything=True)
            for members in self._round.filling.values():
                self._send(members)
            self._receive()
        if (ddp := self._options.exact_for) and not (buckets := reducer.buckets_of(ddp)).final:
            order = [*self._round.ready, *(p for p in self._options.parameters if p not in self._round.ready)]
            with self._follower.own_work():
                buckets.regroup(reducer.regrouped(ddp, order))
        self._round, self._accumulating, self._first_round = _Round(), set(), False
        return True

    def _add(self, parameter: torch.Tensor) -> None:
        options, filling, kind = self._options, self._round.filling, _kind(parameter)
        if options.exact_for:
            self._send_like_ddp(everything=False)
            return
        limit_bytes = options.bucket_bytes if self._round.sent else options.first_bucket_bytes
        # Unlike DDP's, a bucket is closed before it overflows. So a large gradient is alone, and needs no second copy.
        if kind in filling and parameter.nbytes + sum(member.nbytes for member in filling[kind]) > limit_bytes:
            self._send(filling.pop(kind))
        if parameter.nbytes >= options.bucket_bytes:
            self._send([parameter])
        else:
            filling.setdefault(kind, []).append(parameter)

    def _send_like_ddp(self, everything: bool) -> None:
        """Each bucket goes once it is full and those before it have gone."""
        for members in reducer.buckets_of(self._options.exact_for).members[self._round.buckets_sent :]:
            if not everything and not all(member in self._round.ready for member in members):
                break
            self._round.buckets_sent += 1
            self._send(members)

    def _send(self, members: list[torch.Tensor]) -> None:
        options, gradients = self._options, [parameter.grad for parameter in members]
        if (
            len(members) == 1
            and gradients[0] is not None
            and gradients[0].is_contiguous()
            and members[0].is_contiguous()
        ):
            views = [self._averaged(gradients[0], None)]
            flat = views[0].view(-1)
        else:
            # A kernel may sum in another order at another alignment, so gradients get the one that DDP gives them.
            flat, views = _bucket(members, aligned=not options.bucket_views and not options.exact_for)
            for view, gradient in zip(views, gradients, strict=True):
                view.zero_() if gradient is None else self._averaged(gradient, view)
        with self._follower.own_work():
            replaced = (
                ()
                if options.bucket_views
                else tuple(self._follower.tracker.find(g) for g in gradients if g is not None)
            )
        bucket = Bucket(self._name(members[0]).rpartition(".")[0], self._first_round, replaced)
        issue = partial(distributed.all_reduce, group=options.group, async_op=True)
        used = [(self._numbers[parameter], parameter.grad is None) for parameter in members]
        self._collectives.start("all_reduce", flat, issue, (options.group and options.group.group_name, used), bucket)
        self._receive()
        self._round.sent.update(members)
        self._round.in_flight = flat, members, views

    def _averaged(self, gradient: torch.Tensor, into: torch.Tensor | None) -> torch.Tensor:
        """DDP divides a gradient that is in its bucket already, and multiplies any other. The last bit can differ."""
        if getattr(gradient, _IN_BUCKET, False):
            return torch.div(gradient, self._options.ranks, out=into)
        return torch.mul(gradient, 1 / self._options.ranks, out=into)

    def _receive(self) -> None:
        if self._round.in_flight:
            flat, members, views = self._round.in_flight
            self._collectives.wait(flat)
            realign = self._options.exact_for and not self._options.bucket_views and len(members) > 1
            for parameter, view in zip(members, views, strict=True):
                if parameter.grad is None:
                    continue
                if parameter in self._accumulating:
                    parameter.grad.copy_(view)
                else:
                    parameter.grad = view.clone() if realign else view
                if self._options.bucket_views:
                    setattr(parameter.grad, _IN_BUCKET, True)

    def _name(self, parameter: torch.Tensor) -> str:
        return self._follower.segment.declared.names.get(id(parameter), "a parameter")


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
    with private.bare_dispatch():
        strides = [torch.empty_like(torch.empty_strided(t.shape, t.stride(), device="meta")).stride() for t in tensors]
    return flat, [flat.as_strided(t.shape, stride, at) for t, stride, at in zip(tensors, strides, starts, strict=False)]
