"""Collectives as operators. Each is a start and a wait, and both write one tensor in place.

They are never recomputed, and each comes after the one before it. So all ranks issue them in the same order, whatever
else their plans do.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed

from lowtide.capture import private
from lowtide.capture.calls import encode
from lowtide.capture.methods import StandIn
from lowtide.capture.recorder import Recorder
from lowtide.core.graph import COLLECTIVE, Operator

WAIT = f"{COLLECTIVE}wait"
_METHODS = {"allreduce": "all_reduce", "broadcast": "broadcast", "reduce": "reduce"}


@dataclass(frozen=True)
class Collective:
    start: Callable[[torch.Tensor], Any]
    """Returns what to wait for, or None."""
    meaning: str
    """Equal on ranks whose calls match."""


class _Done:
    """What `async_op=True` returns in a recording. A plan waits at once."""

    def wait(self, timeout: object = None) -> bool:
        return True

    is_completed = wait


class Collectives:
    def __init__(self, recorder: Recorder, group: Any, ranks: int) -> None:
        """`group` is that of the step's DistributedDataParallel model, if it has one."""
        self.started: dict[int, Collective] = {}
        self._recorder, self._group, self._ranks = recorder, group, ranks
        self._latest: tuple[int, ...] = ()

    def start(self, kind: str, tensor: torch.Tensor, issue: Callable[[torch.Tensor], Any], details: object) -> None:
        size_bytes = tensor.numel() * tensor.element_size()
        # A ring sends each byte twice, but for this rank's share (Patarasuk and Yuan, 2009).
        sent_bytes = (2 if kind == "all_reduce" else 1) * size_bytes * (self._ranks - 1) // self._ranks
        index = self._add(f"{COLLECTIVE}{kind}", tensor, sent_bytes)
        self.started[index] = Collective(issue, repr((kind, tensor.numel(), tensor.dtype, details)))

    def wait(self, tensor: torch.Tensor) -> None:
        self._add(WAIT, tensor, 0)

    def _add(self, target: str, tensor: torch.Tensor, sent_bytes: int) -> int:
        builder, index = self._recorder.builder, len(self._recorder.builder.operators)
        with self._recorder.aside(), private.unrecorded():
            view, (phase, module) = builder.view(tensor), self._recorder.whereabouts()
        builder.describe(view.value, spillable=False)
        builder.operators.append(
            Operator(
                name=f"{target.removeprefix(COLLECTIVE)}.{index}",
                reads=(view.value,),
                writes=(builder.next_version(view.value),),
                once=True,
                after=self._latest,
                target=target,
                phase=phase,
                module=module,
                moved_bytes=sent_bytes,
                call={"args": [encode(view)], "kwargs": {"ranks": self._ranks}, "results": []},
            )
        )
        self._latest = (index,)
        return index

    def stand_ins(self) -> Iterator[StandIn]:
        """For the step's own calls. With no group to agree on a plan, they reach the recorder, which refuses them."""
        for method in _METHODS if self._group is not None else ():
            yield distributed.ProcessGroup, method, self._stand_in(method, getattr(distributed.ProcessGroup, method))

    def _stand_in(self, method: str, real: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: Any, tensors: Any, *options: Any, **named: Any) -> Any:
            if self._recorder not in private.active_modes() or named or torch.is_tensor(tensors) or len(tensors) != 1:
                return real(group, tensors, *options, **named)
            if not same_ranks(group, self._group):
                self._recorder.refuse(
                    f"this {_METHODS[method]} is among other ranks than the DistributedDataParallel model's. "
                    "Call it outside the step"
                )
            how = [(getattr(o, "rootRank", None), getattr(getattr(o, "reduceOp", None), "op", None)) for o in options]
            self.start(_METHODS[method], tensors[0], lambda t: real(group, [t], *options), (group.group_name, how))
            self.wait(tensors[0])
            return _Done()

        return call


def same_ranks(one: Any, other: Any) -> bool:
    return distributed.get_process_group_ranks(one) == distributed.get_process_group_ranks(other)
