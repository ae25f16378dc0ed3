"""What the parts of following know of each other: the follower's helpers of it, and it of whoever runs its kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from lowtide.capture.paths import Form, Paths
from lowtide.capture.segment import Purpose, Segment
from lowtide.capture.sizes import Sizes
from lowtide.capture.tracker import Tracker
from lowtide.capture.trail import BASE, ROLES
from lowtide.ir.calls import Layout


class Use(NamedTuple):
    number: int
    layout: Layout
    is_base: bool
    """Whether that is the layout which the storage was made with, or first used with."""
    pending: bool

    @property
    def code(self) -> int:
        return self.number * ROLES + self.is_base * BASE


class Executor(Protocol):
    """Runs what a follower has issued."""

    segment: Segment

    def launch(self) -> None:
        """Run as much as the nodes so far allow."""

    def values_for(self, used: Sequence[Use]) -> Sequence[torch.Tensor]:
        """The operands of the read that was just issued. They are valid until the next launch."""

    def end_segment(self) -> None:
        """Run all that was issued, and begin a new segment."""

    def stop(self) -> None:
        """Drop the running plan and its memory. Nothing that was issued is lost."""

    def require_unchanged(self) -> None:
        """Raise if another thread has written to a tensor that a node uses."""

    def before_writing(self, tensors: Sequence[torch.Tensor]) -> None:
        """These real tensors are about to be written outside any plan."""

    def before_collective(self) -> None:
        """The step's own code is about to wait for other ranks."""

    def measured(self, run: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
        """Its result, and the most memory that it held beside that."""


class Following(Protocol):
    """A `Follower`, as the code that reads values and runs operators at once uses it."""

    paths: Paths
    tracker: Tracker
    executor: Executor
    purpose: Purpose

    @property
    def segment(self) -> Segment: ...

    def refuse(self, cause: str) -> NoReturn: ...

    def visible_among(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]: ...

    def use(self, tensors: list[torch.Tensor]) -> list[Use]: ...

    def append(self, form: Form, sizes: Sizes, used: Sequence[Use]) -> None: ...
