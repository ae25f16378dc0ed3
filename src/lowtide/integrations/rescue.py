"""A refusal in mid-run loses nothing: the trainer's own checkpoint is written for the last finished update."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lowtide.core.errors import LowtideError
from lowtide.integrations.boundary import Buffers, Generators, generator_states, set_generators


class Rescue(ABC):
    """A subclass calls `note_boundary` before the first batch of each update, where its trainer would resume."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self._buffers, self._is_refused = trainer, Buffers(), False
        self.generators: Generators = {}
        self.updates = 0
        """How many had been made at the latest boundary."""

    def note_boundary(self, updates: int, model: nn.Module, may_accumulate: bool) -> None:
        """A single batch is taken back by its own call."""
        self.updates = updates
        if self.saves:
            self.generators = generator_states(self.own_generators)
            if may_accumulate:
                self._buffers.keep(model)

    def around(self, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """All of training."""
        self.updates, self.generators, self._buffers, self._is_refused = 0, {}, Buffers(), False
        try:
            return real(*args, **kwargs)
        except LowtideError as refusal:
            if self.updates and self._is_refused:
                refusal.add(
                    f"The model has had {self.updates} update{'s' * (self.updates > 1)}. {self._rescued(refusal)}"
                )
            raise

    def step(self, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A planned part of an update. An error from anywhere else says nothing of where training stands."""
        self._is_refused = True
        result = real(*args, **kwargs)
        self._is_refused = False
        return result

    def _rescued(self, refusal: LowtideError) -> str:
        """What has become of them, in words."""
        causes = {
            "saving is turned off": not self.saves,
            "the other ranks have not heard of this": not refusal.is_on_all_ranks,
            "the next update had begun": refusal.may_have_updated and self.has_stepped,
        }
        if cause := next((cause for cause, holds in causes.items() if holds), None):
            return f"No checkpoint was written, since {cause}. The model in memory still has them"
        self._buffers.put_back()
        set_generators(self.generators, self.own_generators)
        try:
            return self.save()
        except (OSError, RuntimeError) as error:  # torch.save raises the second for a full disk
            return f"A checkpoint could not be written ({error}). The model in memory still has them"

    @property
    def own_generators(self) -> list[torch.Generator]:
        """Those that the run draws from, beside the default ones."""
        return []

    @property
    @abstractmethod
    def saves(self) -> bool: ...

    @property
    @abstractmethod
    def has_stepped(self) -> bool:
        """Whether the refused call may have come to an optimizer's step."""

    @abstractmethod
    def save(self) -> str:
        """On every rank. Returns where the checkpoint is and how to go on, in words."""
