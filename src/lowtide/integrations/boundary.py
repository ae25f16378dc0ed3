"""What the batches of an update change before the update itself: the random generators, and the modules' buffers."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from lowtide import private
from lowtide.capture.undo import KEPT_BYTES

Generators = dict[str, Any]
"""Tensors and plain data alone, so that a checkpoint with them loads under `weights_only`."""


def generator_states(own: Sequence[torch.Generator] = ()) -> Generators:
    """The default ones, and these."""
    name, words, *rest = np.random.get_state()
    states = {"python": random.getstate(), "numpy": (name, torch.from_numpy(np.int64(words)), *rest)}
    on_gpu = {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
    return states | on_gpu | {"cpu": torch.get_rng_state(), "own": [each.get_state() for each in own]}


def set_generators(states: Generators, own: Sequence[torch.Generator] = ()) -> None:
    for generator, state in zip(own, states["own"], strict=False):
        generator.set_state(state.cpu())
    name, words, *rest = states["numpy"]
    random.setstate(states["python"])
    np.random.set_state((name, words.cpu().numpy().astype(np.uint32), *rest))
    torch.set_rng_state(states["cpu"].cpu())
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"].cpu())


class Buffers:
    """A large one, such as a quantized weight, is copied only once it has been seen to change."""

    def __init__(self) -> None:
        self._versions: dict[tuple[int, str], tuple[int, int] | None] = {}
        """None for one that has changed."""
        self._kept: list[tuple[dict[str, Any], str, torch.Tensor, torch.Tensor]] = []

    def keep(self, model: nn.Module) -> None:
        self._kept = []
        for module in model.modules():
            for name, buffer in (table := private.buffers_of(module)).items():
                if buffer is None or buffer.is_inference() or buffer.layout is not torch.strided:
                    continue
                key, version = (id(module), name), (id(buffer), private.version(buffer))
                if self._versions.setdefault(key, version) != version:
                    self._versions[key] = None
                if buffer.nbytes <= KEPT_BYTES:
                    self._kept.append((table, name, buffer, buffer.detach().clone()))
                elif self._versions[key] is None:
                    self._kept.append((table, name, buffer, buffer.detach().to("cpu", copy=True)))

    def put_back(self) -> None:
        for table, name, buffer, copy in self._kept:
            table[name], buffer.data = buffer, copy.to(buffer.device)
