"""Issues `fully_shard`'s gathers and reductions as part of the step. Its other Python runs as usual.

Each weight is gathered once for a forward, by a kernel that a plan may repeat. Gradients are reduced in FSDP's own
buffers' layout and on its own process groups, so the sums have its bits.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from statistics import median_low
from typing import Any

import torch
from torch import distributed

from lowtide import private
from lowtide.capture import access, sharded
from lowtide.capture.call import FollowedCall
from lowtide.capture.patches import Replacements
from lowtide.capture.state import state_of
from lowtide.core.budget import Budget
from lowtide.core.graph import Phase, Role
from lowtide.distributed import fsdp, links
from lowtide.distributed.collectives import Collectives, Start, unseen_by_autograd
from lowtide.distributed.turns import Source
from lowtide.ir.gather import gather_shards

_AHEAD_SHARE = 0.03


@dataclass
class _InFlight:
    reduction: fsdp.Reduction
    flat: torch.Tensor
    starts: list[int]
    factors: tuple[Any, ...]


class Shards:
    """Stands in during one call."""

    def __init__(self, call: FollowedCall, states: Sequence[fsdp.State]) -> None:
        self._call, self._follower, self.states, self._groups = call, call.follower, states, fsdp.groups_of(states)
        owned = [(group, weight) for group in self._groups for weight in fsdp.weights_of(group)]
        self._names = {id(weight): str(at) for at, (_, weight) in enumerate(owned)}
        self._weights = [weight for _, weight in owned]
        self.sources = {
            str(at): Source(partial(self._bytes_of, weight), fsdp.dtype_of(weight), fsdp.process_groups(group)[0])
            for at, (group, weight) in enumerate(owned)
        }
        self._collectives = Collectives(self._follower, fsdp.process_groups(self._groups[0])[0].size())
        self._in_flight: _InFlight | None = None
        self._gathered: set[int] = set()
        self._wholes = [(whole, whole.data, whole.grad) for whole in map(fsdp.whole_of, self._weights)]
        self._versions: dict[int, int] = {}
        """By the id of a weight that this segment has gathered or reduced: the node that has last written its shard."""
        self._unreduced: set[int] = set()
        self._made: dict[int, tuple[int, int]] = {}
        """By the id of a gathered weight: its storage's address, and the node of this segment that has made it."""

    def _bytes_of(self, weight: fsdp.Weight) -> torch.Tensor:
        return self._follower.tracker.in_holder(fsdp.shard_of(weight))

    def ahead_bytes(self, budget: Budget) -> int:
        """Room for a typical group's gathers, if that is a small share of the budget."""
        sizes_bytes = [
            sum(fsdp.whole_of(each).numel() * fsdp.dtype_of(each).itemsize for each in fsdp.weights_of(group))
            for group in self._groups
        ]
        return 0 if budget.lowest else int(min(median_low(sizes_bytes), _AHEAD_SHARE * (budget.size_bytes or math.inf)))

    def begin_segment(self) -> None:
        """All this rank's state counts against the budget, whether or not the segment uses it."""
        segment, declared = self._follower.segment, self._call.declared
        state = (x for each in declared.optimizers for own in state_of(each).values() for x in own.values())
        gradients = [each.grad for each in declared.tensors if private.is_dtensor(each) and each.grad is not None]
        self._versions, self._unreduced, segment.before_update = {}, set(), self._end_gathers
        self._made = {key: (address, 0) for key, (address, _) in self._made.items()}
        for role, tensors in (
            (Role.PARAMETER, map(fsdp.shard_of, self._weights)),
            (Role.OPTIMIZER_STATE, filter(private.is_dtensor, state)),
            (Role.GRADIENT, (*gradients, *fsdp.waiting_gradients(self.states))),
        ):
            for tensor in map(private.local_of, tensors):
                segment.watch(segment.tracker.tensor_on(private.storage_of(tensor)), role=role)

    def replacements(self) -> Replacements:
        kind, module = fsdp.owners()
        return (
            (kind, fsdp.UNSHARD, _unshard),
            (kind, fsdp.AWAIT_UNSHARD, _await_unshard),
            (kind, fsdp.FINALIZE, _finalize),
            (module, fsdp.REDUCE, _reduce),
        )

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        for part in fsdp.mutable_parts(self.states):
            self._call.checkpoint.keep(part)
        try:
            yield
            self._require_as_gathered(self._weights, or_written=False)
        finally:
            with private.bare_dispatch(), private.without_torch_function():
                self._in_flight = None
                for group in self._groups:
                    fsdp.show_shards(group)
                for whole, data, _ in self._wholes:
                    whole.data = data
                fsdp.forget_events(self.states)

    def undo(self) -> None:
        for whole, _, gradient in self._wholes:
            whole.grad = gradient

    def close(self) -> None:
        sharded.forget_state()

    def gather(self, group: fsdp.Group) -> None:
        follower = self._follower
        if not any(group is each for each in self._groups):
            follower.refuse("this model from fully_shard was not passed to lowtide.optimize. Pass it with the state")
        is_reused = not fsdp.needs_gather(group) and not group.is_unsharded
        self._require_as_gathered(fsdp.weights_of(group), or_written=is_reused)
        if fsdp.needs_gather(group) or not (group.is_unsharded or id(group) in self._gathered):
            self._gathered.add(id(group))
            with follower.own_work():
                if any(self._was_written(weight) for weight in fsdp.weights_of(group)):
                    access.end_segment(follower, "the step changes a sharded weight and then uses it")
            for weight in fsdp.weights_of(group):
                self._gather(weight)
        fsdp.show_wholes(group)

    def _written_at(self, weight: fsdp.Weight) -> int:
        return self._follower.tracker.status(fsdp.shard_of(weight)).written_at

    def _was_written(self, weight: fsdp.Weight) -> bool:
        """In this segment, other than by a reduction."""
        return self._written_at(weight) != self._versions.get(id(weight), 0)

    def _gather(self, weight: fsdp.Weight) -> None:
        follower, whole, source = self._follower, fsdp.whole_of(weight), self.sources[name := self._names[id(weight)]]
        with unseen_by_autograd(follower, Phase.BACKWARD if private.in_backward() else Phase.FORWARD):
            rows = gather_shards(fsdp.shard_of(weight), name, source.group.size(), source.dtype)
            whole.data = rows.view(-1)[: whole.numel()].view(whole.shape)
        with follower.own_work():
            if not follower.tracker.status(rows).pending or not follower.tracker.status(fsdp.shard_of(weight)).held:
                follower.refuse("a sharded weight is used on another CUDA stream, or NumPy has a view of its shard")
            self._made[id(weight)] = private.storage_address(rows), follower.tracker.status(rows).written_at
        self._unreduced.add(id(weight))

    def _require_as_gathered(self, weights: Sequence[fsdp.Weight], or_written: bool) -> None:
        """Plain FSDP would lose such a change when it gathers for the backward, or keep a replacement for good."""
        with self._follower.own_work():
            for weight in (each for each in weights if id(each) in self._made):
                whole, (address, made_at) = fsdp.whole_of(weight), self._made[id(weight)]
                is_written = or_written and self._follower.tracker.status(whole).written_at != made_at
                if is_written or private.storage_address(whole) != address:
                    self._follower.refuse(
                        f"a forward changes the gathered weight {self._name(weight)}, which never reaches its shards. "
                        "Change the sharded weight, before the forward"
                    )

    def _name(self, weight: fsdp.Weight) -> str:
        return self._call.declared.names.get(id(weight.sharded_param), "")

    def _end_gathers(self) -> None:
        """Of the weights that no reduction has followed, such as a teacher's. All ranks may then change them."""
        if self._unreduced and not private.in_backward():
            self.require_lendable()
            weights = [each for each in self._weights if id(each) in self._unreduced]
            with unseen_by_autograd(self._follower, Phase.BACKWARD):
                token = fsdp.shard_of(weights[0]).new_empty(1)
                self._start("fence", token, lambda _: None, weights)
                self._collectives.wait(token)

    def _start(self, kind: str, tensor: torch.Tensor, begin: Start, weights: Sequence[fsdp.Weight]) -> None:
        """No rank gathers these weights after it."""
        names, shards = [self._names[id(each)] for each in weights], list(map(fsdp.shard_of, weights))
        self._collectives.start(kind, tensor, begin, names, fences=shards)
        with self._follower.own_work():
            self._versions |= {id(weight): self._written_at(weight) for weight in weights}
        self._unreduced -= set(map(id, weights))

    def require_lendable(self) -> None:
        """Another rank may need a shard as it was for as long as this segment has not reduced its gradient."""
        for weight in self._weights:
            if id(weight) in self._unreduced and self._was_written(weight):
                self._follower.refuse(
                    f"the step changes a sharded weight that it has used, {self._name(weight)}, while another rank may "
                    "still gather it. Change it before its use, after the optimizer's step, or in another call"
                )

    def reduce(self, reduction: fsdp.Reduction) -> tuple[Any, ...]:
        """It is awaited once the next has begun, or at the end of the backward."""
        ranks, factors = reduction.shards_group.size(), reduction.factors()
        counts = [fsdp.shard_of(weight).numel() for weight in reduction.weights]
        starts = [sum(counts[:at]) for at in range(len(counts))]
        with unseen_by_autograd(self._follower, Phase.BACKWARD):
            flat = packed(reduction.gradients, counts, ranks, reduction.reduce_dtype)
            reduction.gradients.clear()
            if factors[0] not in (None, 1):
                flat.div_(factors[0])
            begin = partial(links.reduce_scatter, group=reduction.shards_group, operation=factors[2])
            self._start("reduce_scatter", flat, begin, reduction.weights)
            self.receive()
            self._in_flight = _InFlight(reduction, flat, starts, factors)
            return reduction.result(self.receive() if reduction.replicas_group is not None else None)

    def receive(self) -> torch.Tensor | None:
        """Returns the sum so far, if it is not yet to be reduced among the replicas."""
        own, self._in_flight = self._in_flight, None
        if own is None:
            return None
        with unseen_by_autograd(self._follower, Phase.BACKWARD):
            reduction, (_, divisor, _, operation) = own.reduction, own.factors
            self._collectives.wait(own.flat)
            total = own.flat[reduction.shards_group.rank()].clone()
            if reduction.replicas_group is not None:
                if not reduction.reduces_replicas:
                    return total if reduction.partial is None else reduction.partial.add_(total)
                if reduction.partial is not None:
                    total.add_(reduction.partial)
                begin = partial(distributed.all_reduce, group=reduction.replicas_group, op=operation, async_op=True)
                self._collectives.start("all_reduce", total, begin, None)
                self._collectives.wait(total)
            total = (total if divisor in (None, 1) else total.div_(divisor)).to(reduction.dtype)
            for weight, start in zip(reduction.weights, own.starts, strict=True):
                fsdp.add_gradient(weight, total, start)
        return None


def packed(gradients: list[torch.Tensor], counts: list[int], ranks: int, dtype: torch.dtype | None) -> torch.Tensor:
    """One row for each rank, with so many elements of each gradient."""
    flat = torch.empty((ranks, sum(counts)), dtype=dtype or gradients[0].dtype, device=gradients[0].device)
    for gradient, stop, count in zip(gradients, accumulate(counts), counts, strict=True):
        _spread(gradient.reshape(-1), flat[:, stop - count : stop])
    return flat


def _spread(gradient: torch.Tensor, rows: torch.Tensor) -> None:
    """Each rank's row gets its part, and zeros where the shards are uneven."""
    full, rest = divmod(gradient.numel(), max(1, rows.shape[1]))
    if full < len(rows):
        rows[full:].zero_()
    if full:
        rows[:full].copy_(gradient[: gradient.numel() - rest].view(full, -1))
    if rest:
        rows[full, :rest].copy_(gradient[-rest:])


def _unshard(step: Any, real: Callable[..., Any], group: fsdp.Group, /, *_: Any, **__: Any) -> None:
    """The plan decides when a gather begins."""


def _await_unshard(step: Any, real: Callable[..., Any], group: fsdp.Group, /) -> None:
    step.shards.gather(group)


def _reduce(step: Any, real: Callable[..., Any], /, *args: Any) -> tuple[Any, ...]:
    return step.shards.reduce(fsdp.Reduction(*args))


def _finalize(step: Any, real: Callable[..., Any], group: fsdp.Group, /) -> None:
    step.shards.receive()
    fsdp.forget_events(step.shards.states)
    real(group)
