"""Follows random generators through a recording, in which they never really advance.

After each random operator its generator is seeded with a token that names that operator. Whatever the step's
Python does to the generator in between, such as checkpointing's save and restore, the next operator then finds
either a token, and continues from there, or a state that the step set itself.
"""

from dataclasses import dataclass

import torch

from lowtide.capture.private import identity

_FIRST_TOKEN = 0x6C6F_7774_0000_0000
START = -1

Origin = int | torch.Tensor
"""A generator's state: as at `START`, as after the operator of this index, or given outright."""


@dataclass(frozen=True)
class Draws:
    """What a replay needs, to give each random operator the state that eager gave it."""

    generators: tuple[torch.Generator, ...]
    source: dict[int, int]
    """For each random operator, the number of its generator."""
    jumps: dict[int, Origin]
    """For an operator that does not continue from the previous draw, where it starts."""
    final: dict[int, Origin]
    """For a generator that does not end at its last draw, where it ends."""


class Generators:
    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._generators: list[torch.Generator] = []
        self._saved: list[torch.Tensor] = []
        self._latest: list[int] = []
        self._source: dict[int, int] = {}
        self._jumps: dict[int, Origin] = {}

    def number(self, generator: torch.Generator, existed: bool = False) -> int:
        """Follow a generator. One that existed before the step carries its state over from call to call."""
        if identity(generator) not in self._numbers:
            self._numbers[identity(generator)] = len(self._generators)
            self._generators.append(generator)
            self._saved.append(generator.get_state())
            self._latest.append(START)
            if existed:
                generator.manual_seed(_FIRST_TOKEN + 1 + START)
        return self._numbers[identity(generator)]

    def draw(self, generator: torch.Generator, operator: int) -> None:
        number = self._source[operator] = self.number(generator)
        if (origin := self._jump(number)) is not None:
            self._jumps[operator] = origin
        generator.manual_seed(_FIRST_TOKEN + 1 + operator)
        self._latest[number] = operator

    def finish(self) -> Draws:
        """Put every generator back as it was."""
        jumps = {number: self._jump(number) for number in range(len(self._generators))}
        for generator, state in zip(self._generators, self._saved, strict=True):
            generator.set_state(state)
        final = {number: origin for number, origin in jumps.items() if origin is not None}
        return Draws(tuple(self._generators), self._source, self._jumps, final)

    def _jump(self, number: int) -> Origin | None:
        generator = self._generators[number]
        operator = generator.initial_seed() - _FIRST_TOKEN - 1
        if operator == self._latest[number]:
            return None
        return operator if START <= operator < 2**32 else generator.get_state()


def default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()  # there are none before
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
