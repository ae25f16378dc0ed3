"""One call of a step under a follower: what is put in place around its Python, and how the call is taken back."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lowtide import private
from lowtide.capture import patches
from lowtide.capture.follower import Follower
from lowtide.capture.frames import run_step, user_line
from lowtide.capture.interrupts import interrupts_deferred
from lowtide.capture.optimizers import Updates
from lowtide.capture.paths import Node, Paths
from lowtide.capture.rollback import Checkpoint
from lowtide.capture.segment import Purpose, Segment
from lowtide.capture.shapes import Allowance
from lowtide.capture.state import Declared, ModulesAndOptimizers
from lowtide.capture.tracker import NO_DATA
from lowtide.core.errors import CaptureError


class FollowedCall(ABC):
    """A subclass decides what becomes of the nodes: it is the follower's `Executor`."""

    def __init__(
        self, state: ModulesAndOptimizers, paths: Paths, purpose: Purpose, max_bytes: float, max_flops: float
    ) -> None:
        """A kernel over `max_bytes` or `max_flops` is not run to check the layouts of its results."""
        self.declared, self._paths = Declared(state), paths
        self.follower = Follower(paths, self, purpose, Allowance(max_bytes, max_flops, self.stop))
        self.assumes_gpu = False
        self.replicas: patches.StandIn | None = None
        self.updates = Updates(self.follower, lambda: patches.current() is self)
        if any(map(nn.parameter.is_lazy, self.declared.tensors)):
            raise CaptureError("a lazy module has no weights yet. Call the model once before the first step.")
        with self.follower.own_work():
            if not paths.nodes and (on_gpu := next((t for t in self.declared.tensors if t.is_cuda), None)) is not None:
                self.follower.use_gpu(on_gpu.device.index)
            self.begin_segment([], "")

    def begin_segment(self, carried: Sequence[torch.Tensor], earlier_line: str) -> None:
        self.segment = Segment(self._paths, self.declared, carried)
        self.checkpoint = Checkpoint(self.segment, earlier_line)
        if self.replicas is not None:  # the Python is running
            self.checkpoint.keep_modules()
        self.follower.first_states.clear()

    @abstractmethod
    def launch(self) -> None: ...

    @abstractmethod
    def values_for(self, node: Node) -> Sequence[torch.Tensor]: ...

    @abstractmethod
    def end_segment(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    def follow(self, function: Callable[..., Any], args: Any, kwargs: Any, replicas: patches.StandIn) -> Any:
        """Run the step's Python."""
        follower, self.replicas = self.follower, replicas
        with follower.own_work():
            self.checkpoint.keep_modules()
        try:
            with (
                patches.applied(self),
                self.updates.standing_in(self.declared.optimizers),
                follower.following(),
                replicas.standing_in(),
            ):
                result = run_step(function, args, kwargs)
        except Exception as error:
            if follower.failure is None and NO_DATA in str(error):
                line = user_line(reversed(list(traceback.walk_tb(error.__traceback__))))
                follower.failure = CaptureError(
                    f"{line}: this reaches for the memory of a tensor that is not computed yet, in a way that lowtide "
                    "cannot see. Call the tensor's .data_ptr() first, which computes it, or do this outside the step."
                )
            if follower.failure is not None and follower.failure is not error:
                raise follower.failure from None
            raise
        if follower.failure is not None:
            raise follower.failure
        return result

    def undo(self) -> list[str]:
        """Returns what is not as it was, in words."""
        with interrupts_deferred(), private.bare_dispatch(), private.without_torch_function(), torch.no_grad():
            self.stop()
            self.updates.reveal_state()
            torch.clear_autocast_cache()  # it may hold pending casts
            return self.checkpoint.restore(list(self.follower.first_states.values()))

    def close(self) -> None:
        """This object is in reference cycles, and must keep no tensor until they are collected."""
        self.segment.tracker.clear()
        self.follower.failure, self.follower.shared = None, []
        for holder in (self.segment, self.checkpoint.applied, self.checkpoint, self.replicas):
            if holder is not None:
                vars(holder).clear()
