"""Takes a call back after a refusal, a kernel's error or Ctrl-C, and says what could not be taken back.

The step's Python has then put pending tensors into modules, gradients and optimizers, and they will never have data.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice
from operator import methodcaller
from typing import Any

import torch
from torch.optim import Optimizer

from lowtide import private
from lowtide.capture.generators import Draw
from lowtide.capture.segment import Segment
from lowtide.capture.state import state_of
from lowtide.capture.tracker import is_plain
from lowtide.capture.undo import Applied
from lowtide.core.errors import LowtideError
from lowtide.ir.scratch import default_generator

_OTHER_PYTHON = "The step's other Python has run, and is not taken back: a counter has counted."
_values = methodcaller("values")


class _Contents:
    """What some tables hold, in two lists. Thousands of copies at each call would keep Python's collector busy."""

    def __init__(self, tables: list[Any]) -> None:
        """Whatever is no dictionary is left out, such as a scripted module's tables."""
        if not all(issubclass(kind, dict) for kind in set(map(type, tables))):
            tables = [table for table in tables if isinstance(table, dict)]
        self._tables, self._counts = tables, list(map(len, tables))
        filled = list(filter(None, tables))
        self._keys, self._items = list(chain.from_iterable(filled)), list(chain.from_iterable(map(_values, filled)))

    def pairs(self) -> Iterator[tuple[dict[Any, Any], dict[Any, Any]]]:
        entries = zip(self._keys, self._items, strict=True)
        return ((table, dict(islice(entries, count))) for table, count in zip(self._tables, self._counts, strict=True))

    def accept(self, wanted: dict[Any, Any], names: Sequence[str]) -> None:
        for table, start, count in zip(self._tables, accumulate(self._counts, initial=0), self._counts, strict=False):
            for at in range(start, start + count) if table is wanted else ():
                self._items[at] = table[self._keys[at]] if self._keys[at] in names else self._items[at]


class Checkpoint:
    """The declared state at the start of a call, or after the latest segment that cannot be taken back.

    It copies tables, and no tensor.
    """

    def __init__(self, segment: Segment, earlier_line: str = "") -> None:
        """`earlier_line` is where that segment ended."""
        self._declared, self._tracker, self._earlier_line = segment.declared, segment.tracker, earlier_line
        self._kept: list[_Contents] = []
        self._owners: dict[int, object] = {}
        self._learns: list[bool] = []
        for optimizer in self._declared.optimizers:
            self.keep(optimizer)
        devices = [torch.device("cpu"), *([] if segment.stream is None else [segment.stream.device])]
        self.draws = [Draw(generator, generator.get_state()) for generator in map(default_generator, devices)]
        self.applied = Applied()
        self._gradient_owners = segment.gradient_owners
        self._note_gradients(hold=False)

    def before_python(self) -> None:
        """A replay has none, so it changes no module, and cannot be refused."""
        self._kept.append(_Contents([*map(vars, self._declared.modules), *self._declared.tables]))
        self._tracker.note_data(self._declared.tensors)
        self._learns = [tensor.requires_grad for tensor in self._declared.tensors]
        self._note_gradients(hold=True)

    def _note_gradients(self, hold: bool) -> None:
        gradients: dict[int, Any] = {at: self._declared.tensors[at].grad for at in self._gradient_owners}
        self.applied.note_gradients(gradients, hold)

    def keep(self, owner: object) -> None:
        """Before the step changes an optimizer, a scheduler or a scaler."""
        if id(owner) not in self._owners:
            self._owners[id(owner)], own = owner, vars(owner)
            self._kept.append(_Contents([own, *own.values()]))
            if isinstance(owner, Optimizer):
                self._kept.append(_Contents([*owner.param_groups, *state_of(owner).values()]))
            elif isinstance(own.get("optimizer"), Optimizer):
                self.keep(own["optimizer"])

    def accept(self, owner: object, names: Sequence[str]) -> None:
        """These attributes stay as they now are, and their old values are let go."""
        for kept in self._kept:
            kept.accept(vars(owner), names)

    def _tables(self) -> list[tuple[dict[Any, Any], dict[Any, Any]]]:
        """Each with what it held."""
        return [pair for kept in self._kept for pair in kept.pairs()]

    @property
    def can_be_restored(self) -> bool:
        return not (self.applied.updates_begun or self.applied.has_lost_bytes)

    @property
    def may_have_updated(self) -> bool:
        return bool(self.applied.updates_begun or self._earlier_line)

    def has_rebound_tensors(self) -> bool:
        """Whether the step has put other tensors into a module or an optimizer, apart from the state of an update."""
        changed = (
            item for table, before in self._tables() for key, item in table.items() if item is not before.get(key)
        )
        made = (
            leaf for leaf in private.tree_leaves(list(changed)) if isinstance(leaf, torch.Tensor) and is_plain(leaf)
        )
        moved = zip(self._declared.tensors, self._tracker.noted_data(), strict=True)
        return any(self._tracker.status(tensor).pending for tensor in made) or any(
            is_plain(old) and private.storage_address(now) != private.storage_address(old) for now, old in moved
        )

    def _is_hollow(self, item: object) -> bool:
        return isinstance(item, torch.Tensor) and is_plain(item) and self._tracker.status(item).hollow

    def restore(self, first_draws: list[Draw]) -> list[str]:
        """Returns what is not as it was, in words."""
        applied = self.applied
        applied.end_segment(self._tracker)
        self._tracker.lift_guards()
        for table, content in reversed(self._tables()):
            if not applied.updates_begun or any(map(self._is_hollow, private.tree_leaves(list(table.values())))):
                table.clear()
                table.update(content)
        if not applied.updates_begun:
            applied.put_back()
        for tensor, data, learns in zip(self._declared.tensors, self._tracker.noted_data(), self._learns, strict=False):
            if tensor.is_leaf and not applied.updates_begun:
                tensor.requires_grad = learns
            if self._is_hollow(tensor) or (not applied.updates_begun and is_plain(data) and not tensor.is_set_to(data)):
                tensor.data = data
        gradients = applied.gradients()
        for at, tensor in enumerate(self._declared.tensors[: self._declared.parameter_count]):
            if tensor.is_leaf:
                tensor.grad = gradients.get(at)
        for draw in (*first_draws, *self.draws):
            draw.generator.set_state(draw.state)
        facts = {
            f"all that the step did before {self._earlier_line} had been applied": self._earlier_line,
            "the step had dropped the gradients that it began with": any(each is None for each in gradients.values()),
            "the step had added to gradients, or written to other tensors in place": applied.has_lost_bytes
            and not applied.updates_begun,
            f"{applied.updates} of {applied.update_count} optimizer updates had been applied"
            + ", and more had begun" * (applied.updates_begun > applied.updates)
            + ", so some weights are a step ahead" * (applied.updates < applied.update_count): applied.updates_begun,
        }
        return [fact for fact, holds in facts.items() if holds]


def explain(error: BaseException, facts: list[str], python_ran: bool) -> None:
    """A refusal says in its own message what was applied. Any other error gets a note."""
    if not isinstance(error, LowtideError):
        whole = "lowtide: the step was interrupted, and all state is whole"
        unchanged = ". No optimizer update had been applied, so the weights are as before the step."
        error.add_note(f"{whole}. But {'; '.join(facts)}." if facts else whole + unchanged)
    elif facts or python_ran:
        state = f"By then, {'; '.join(facts)}" if facts else "Modules, optimizers and schedulers are as before the call"
        error.add(f"{state}.{f' {_OTHER_PYTHON}' * python_ran}")
