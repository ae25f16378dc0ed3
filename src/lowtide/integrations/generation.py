"""transformers' `generate` runs as it does without lowtide: every token would be a read on a new path."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import islice
from typing import Any

from torch import nn

from lowtide.capture import patches
from lowtide.capture.state import Declared
from lowtide.core.budget import format_bytes
from lowtide.device import homes
from lowtide.device.arena import arena, trim_heap
from lowtide.planning.automatic import device_of

Limits = Callable[[], tuple[int | None, Declared]]
"""Gives the budget, and the state that counts against it."""
_LIBRARY_BYTES = 32 * 2**20
"""What a process may grow by for code that it runs for the first time."""


def release_memory() -> None:
    """Before work that is not planned. The next plan takes the arena's pages back. A GPU's plans keep none."""
    homes.drop_pages()
    if arena.cache_info().currsize and (own := arena()):
        own.release()
        trim_heap()


class Generation:
    def __init__(self) -> None:
        self._is_watching = self._warned = False

    @contextmanager
    def unplanned(self, limits: Limits) -> Iterator[None]:
        mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
        if mixin is None or self._is_watching:
            yield
            return
        real = mixin.generate

        @wraps(real)
        def generate(*args: Any, **kwargs: Any) -> Any:
            return patches.unfollowed(self._measured, limits, real, *args, **kwargs)

        try:
            mixin.generate, self._is_watching = generate, True
            yield
        finally:
            mixin.generate, self._is_watching = real, False

    def _measured(
        self, limits: Limits, real: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        """The process's own counters are not reset, so only a peak above all earlier ones shows."""
        release_memory()
        device = device_of(list(islice(model.parameters(), 1)))
        before_bytes, highest_bytes = device.usage_bytes()
        result = real(model, *args, **kwargs)
        if not self._warned and (peak_bytes := device.usage_bytes()[1]) > highest_bytes:
            budget_bytes, declared = limits()
            if not device.asynchronous:
                peak_bytes += declared.size_bytes(device.place) - before_bytes
            if budget_bytes and peak_bytes > budget_bytes + _LIBRARY_BYTES * (not device.asynchronous):
                self._warned = True
                warnings.warn(
                    f"lowtide: generating text took {format_bytes(peak_bytes)}, over the budget of "
                    f"{format_bytes(budget_bytes)}. Generation is not planned. Generate fewer or shorter sequences at "
                    "a time, or use fewer beams.",
                    stacklevel=1,
                )
        return result
