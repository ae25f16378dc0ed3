"""The collectives of DDP and FSDP as operators. Each is a start and a wait, and both write one tensor in place.

They are never recomputed, and each comes after the one before it. So all ranks issue them in the same order, whatever
else their plans do.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed

from lowtide import private
from lowtide.capture.follower import Follower
from lowtide.capture.interfaces import Use
from lowtide.capture.paths import Bucket, Form
from lowtide.capture.trail import WRITTEN
from lowtide.core.graph import COLLECTIVE, WAIT, Phase
from lowtide.ir.calls import CollectiveCall, View

Start = Callable[[torch.Tensor], Any]
"""Starts a collective on this tensor, and returns what to wait for, or None."""


class Collectives:
    def __init__(self, follower: Follower, ranks: int) -> None:
        self._follower, self._ranks = follower, ranks

    def start(
        self,
        kind: str,
        tensor: torch.Tensor,
        start: Start,
        details: object,
        bucket: Bucket | None = None,
        fences: Sequence[torch.Tensor] = (),
    ) -> None:
        """`fences` count as written, so no plan moves a use of them across it."""
        # A ring sends each byte twice, but for this rank's share (Patarasuk and Yuan, 2009).
        sent_bytes = (2 if kind == "all_reduce" else 1) * tensor.nbytes * (self._ranks - 1) // self._ranks
        self._issue(
            f"{COLLECTIVE}{kind}",
            [tensor, *fences],
            sent_bytes,
            repr((kind, tensor.shape, tensor.dtype, details)),
            start,
            bucket,
        )

    def wait(self, tensor: torch.Tensor) -> None:
        self._issue(WAIT, [tensor], 0, "wait", None, None)

    def _issue(
        self,
        target: str,
        tensors: list[torch.Tensor],
        sent_bytes: int,
        signature: str,
        start: Start | None,
        bucket: Bucket | None,
    ) -> None:
        def describe(used: list[Use]) -> Form:
            call = CollectiveCall(View(0, used[0].layout), self._ranks)
            return Form(
                target, call, (WRITTEN,) * len(used), has_effects=True, sent_bytes=sent_bytes, communication=signature
            )

        self._follower.issue_described(tensors, f"{target} {signature}", describe, start)
        (segment := self._follower.segment).communicates = True
        if bucket:
            segment.buckets[segment.position] = bucket


@contextmanager
def unseen_by_autograd(follower: Follower, phase: Phase) -> Iterator[None]:
    """Followed, but with no history and no change of version."""
    outer, follower.phase = follower.phase, phase
    try:
        with torch.no_grad(), private.below_autograd():
            yield
    finally:
        follower.phase = outer


def same_ranks(one: Any, other: Any) -> bool:
    return distributed.get_process_group_ranks(one) == distributed.get_process_group_ranks(other)
