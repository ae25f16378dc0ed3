"""Counts the memory of work outside the plan: its workspace while it runs, and its results while they live."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from lowtide import private
from lowtide.capture import access
from lowtide.capture.interfaces import Following
from lowtide.capture.segment import COUNTED_BYTES, Purpose, Segment
from lowtide.capture.tracker import is_plain
from lowtide.ir.tensors import tensors_in

_TINY_BYTES = 2**11
"""PyTorch's own work on less than this is taken to need no workspace."""


class Room:
    """For one piece of work. Its workspace is measured when it really runs, and scaled to similar sizes.

    Call `read`, `measuring` and `close`, in that order.
    """

    def __init__(
        self, follower: Following, work: Hashable, given: Sequence[torch.Tensor], hidden_bytes: int, is_own: bool
    ) -> None:
        """No trace shows its `hidden_bytes`. `is_own` says that it is PyTorch's."""
        given, self._follower, self._hidden_bytes = list(filter(is_plain, given)), follower, hidden_bytes
        self._size_bytes = sum(tensor.numel() * tensor.element_size() for tensor in given)
        self._device = next((tensor.device for tensor in given if tensor.is_cuda), torch.device("cpu"))
        self._counts = follower.purpose is Purpose.RUN and self._size_bytes > _TINY_BYTES * is_own
        self._seen, self._key = follower.paths.workspaces, (work, self._size_bytes.bit_length())
        size_bytes, workspace_bytes = self._seen.get(self._key, (1, 0))
        self._needed_bytes = self._counted(workspace_bytes * max(1, self._size_bytes / size_bytes))
        self._read_at: tuple[Segment, int] | None = None

    def _counted(self, measured_bytes: float) -> int:
        total_bytes = int(measured_bytes) + self._hidden_bytes
        return total_bytes if self._counts and total_bytes >= COUNTED_BYTES else 0

    def read(self, tensors: Sequence[torch.Tensor], cause: str) -> list[torch.Tensor]:
        """Their values, while the plan leaves the room."""
        follower, before = self._follower, (self._follower.segment, self._follower.segment.position)
        values = access.read(follower, tensors, cause, self._needed_bytes)
        if (now := (follower.segment, follower.segment.position)) != before and now[1]:
            self._read_at = now
        return values

    def measuring(self, run: Callable[[], Any]) -> Any:
        if not self._counts or self._key in self._seen:
            return run()
        result, workspace_bytes = self._follower.executor.measured(run, self._device)
        self._seen[self._key], self._needed_bytes = (self._size_bytes, workspace_bytes), self._counted(workspace_bytes)
        return result

    def close(self, result: Any, given: Sequence[torch.Tensor]) -> None:
        follower = self._follower
        if self._read_at:
            self._read_at[0].leave_room(self._read_at[1], self._needed_bytes)
        elif self._needed_bytes:
            access.read(follower, [], "", self._needed_bytes)
        operands = {private.storage_address(tensor) for tensor in given if is_plain(tensor)}
        new = [each for each in tensors_in(result) if is_plain(each) and private.storage_address(each) not in operands]
        follower.tracker.judge([each for each in new if private.storage_of(each).resizable()], False)
        for tensor in new:
            number = follower.segment.watch(tensor, COUNTED_BYTES)
            if follower.purpose is Purpose.REPLAY:
                follower.segment.literals.add(number)
