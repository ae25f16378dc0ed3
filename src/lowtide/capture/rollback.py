"""Takes a call back after a refusal, a kernel's error or Ctrl-C, and says what could not be taken back.

The step's Python has then put pending tensors into modules, gradients and optimizers, and they will never have data.
"""

import weakref
from typing import Any, NamedTuple

import torch

from lowtide import private
from lowtide.capture.generators import Draw
from lowtide.capture.optimizers import state_of
from lowtide.capture.segment import Segment
from lowtide.capture.tracker import is_plain
from lowtide.core.errors import LowtideError
from lowtide.ir.scratch import default_generator

KEPT_BYTES = 2**16
"""A tensor up to this size, such as a running mean, is copied before a plan writes to it early."""


class Applied:
    """What plans have really done in one segment."""

    def __init__(self) -> None:
        self.writes: set[int] = set()
        """The positions of the harmless writes that have run."""
        self.committed = self.wrote_large = False
        self.updates = self.updates_begun = self.update_count = 0
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def keep(self, *tensors: torch.Tensor) -> None:
        for tensor in tensors:
            if tensor.nbytes > KEPT_BYTES:
                self.wrote_large = True
            elif not self.updates_begun:
                self.copies.append((tensor, tensor.clone()))

    def commit(self, update_count: int) -> None:
        self.committed, self.update_count = True, update_count


class _Gradient(NamedTuple):
    tensor: weakref.ref[torch.Tensor]
    dtype: torch.dtype
    stride: tuple[int, ...] | None
    offset: Any

    @classmethod
    def of(cls, gradient: torch.Tensor) -> "_Gradient":
        place = (gradient.stride(), gradient.storage_offset()) if is_plain(gradient) else (None, 0)
        return cls(weakref.ref(gradient), gradient.dtype, *place)


class Checkpoint:
    """The declared state at the start of a segment. It copies tables, and no tensor."""

    def __init__(self, segment: Segment, earlier_line: str = "") -> None:
        """`earlier_line` is where the segment before this one ended."""
        declared, self._tracker, self._earlier_line = segment.declared, segment.tracker, earlier_line
        self._declared = declared
        tables: list[dict[Any, Any]] = []
        for optimizer in declared.optimizers:
            state = state_of(optimizer)
            tables += *optimizer.param_groups, state, *(each for each in state.values() if type(each) is dict)
        self._tables, self._contents = list[dict[Any, Any]](), list[dict[Any, Any]]()
        self._data: list[torch.Tensor] = []
        self._keep(tables)
        # Held weakly, since the step may drop them to make room.
        self._gradients = {at: _Gradient.of(gradient) for at, gradient in declared.gradients().items()}
        self._gradient_numbers = segment.gradient_numbers()
        devices = [torch.device("cpu"), *([] if segment.stream is None else [segment.stream.device])]
        self.draws = [Draw(generator, generator.get_state()) for generator in map(default_generator, devices)]
        self.applied = Applied()

    def keep_modules(self) -> None:
        """Before the step's Python runs. A replay has none, and changes no module."""
        self._keep([table for each in self._declared.modules for table in (vars(each), *private.own_tensors(each))])
        self._data = [tensor.data for tensor in self._declared.tensors]

    def _keep(self, tables: list[dict[Any, Any]]) -> None:
        plain = [table for table in tables if isinstance(table, dict)]  # a scripted module's are not
        self._tables += plain
        self._contents += [table.copy() for table in plain]

    def has_rebound_tensors(self) -> bool:
        """Whether the step has put other tensors into a module or an optimizer."""
        changed = (
            item
            for table, before in zip(self._tables, self._contents, strict=True)
            for key, item in table.items()
            if item is not before.get(key)
        )
        moved = zip(self._declared.tensors, self._data, strict=True)
        return any(self._is_pending(leaf) for item in changed for leaf in private.tree_leaves(item)) or any(
            is_plain(old) and private.storage_address(now) != private.storage_address(old) for now, old in moved
        )

    def _is_pending(self, item: object) -> bool:
        return isinstance(item, torch.Tensor) and is_plain(item) and self._tracker.status(item)[4]

    def _gradient(self, at: int) -> torch.Tensor | None:
        """The step may have dropped the tensor while a node still holds its bytes."""
        reference, dtype, stride, offset = self._gradients[at]
        if (gradient := reference()) is not None or stride is None:
            return gradient
        for whole in self._tracker.whole(self._gradient_numbers[at]):
            shape = self._declared.tensors[at].shape
            return whole.new_empty(0, dtype=dtype).set_(private.storage_of(whole), offset, shape, stride)
        return None

    def restore(self, first_draws: list[Draw]) -> list[str]:
        """Returns what is not as it was, in words."""
        applied, lost = self.applied, 0
        for table, content in zip(self._tables, self._contents, strict=True):
            if not applied.updates_begun or any(map(self._is_pending, private.tree_leaves(list(table.values())))):
                table.clear()
                table.update(content)
        for at, tensor in enumerate(self._declared.tensors):
            if self._data and self._is_pending(tensor):
                tensor.data = self._data[at]
            if tensor.is_leaf and at < self._declared.parameter_count:
                tensor.grad = self._gradient(at) if at in self._gradients else None
                lost += at in self._gradients and tensor.grad is None
        for tensor, copy in reversed(applied.copies) if not applied.updates_begun else ():
            tensor.copy_(copy)
        for draw in (*first_draws, *self.draws):
            draw.generator.set_state(draw.state)
        facts = {
            f"all that the step did before {self._earlier_line} had been applied": self._earlier_line,
            "the step had dropped the gradients that it began with": lost,
            "the step had added to gradients, or written to other tensors in place": applied.wrote_large
            or (applied.committed and not applied.updates_begun),
            f"{applied.updates} of {applied.update_count} optimizer updates had been applied"
            + ", and more had begun" * (applied.updates_begun > applied.updates)
            + ", so some weights are a step ahead" * (applied.updates < applied.update_count): applied.updates_begun,
        }
        return [fact for fact, holds in facts.items() if holds]


def explain(error: BaseException, facts: list[str]) -> None:
    """A refusal says in its own message what was applied. Any other error gets a note."""
    if not isinstance(error, LowtideError):
        whole = "lowtide: the step was interrupted, and all state is whole and in memory"
        unchanged = ". No optimizer update had been applied, so the weights are as before the step."
        error.add_note(f"{whole}. But {'; '.join(facts)}." if facts else whole + unchanged)
    elif facts:
        error.args = (f"{str(error).rstrip('.')}. By then, {'; '.join(facts)}.", *error.args[1:])
