"""Works out small tensors for real during a recording, where the step's Python asks for their values.

A tensor that is built from constants alone, such as lengths from `arange`, is the same at every call. One that also
depends on inputs is worked out only for Hugging Face's choice of attention mask, and becomes a fact that each call
must meet.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from lowtide.capture.builder import Builder
from lowtide.capture.calls import View, arguments, decode, find_operator, flat_results, start_bytes_of, views
from lowtide.core.graph import Operator, Role

MAX_BYTES = 16 * 2**20
_INPUT_COPIES = 32
"""A mask is worked out from a few tensors of the tokens' size, so the limit grows with the inputs."""


@dataclass(frozen=True)
class Recipe:
    """The operators that lead to one tensor."""

    view: View
    operators: tuple[Operator, ...]
    sources: frozenset[int]
    """The initial values that they start from."""
    homes: list[int]

    def run(self, sources: Mapping[int, torch.Tensor]) -> torch.Tensor:
        places = {self.homes[at]: (sources[at].untyped_storage(), start_bytes_of(sources[at])) for at in self.sources}

        def resolve(found: Any) -> torch.Tensor:
            return found.layout.view(*places[self.homes[found.value]])

        for operator in self.operators:
            args, kwargs = arguments(operator.call, resolve)
            results = flat_results(find_operator(operator.target)(*args, **kwargs))
            for made, tensor in zip(decode(operator.call["results"]), results, strict=True):
                if made is not None:
                    places[self.homes[made.value]] = tensor.untyped_storage(), 0
        return resolve(self.view)


class Constants:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self.literals: set[int] = set()
        """Initial values that the step's own Python spelled out, such as `torch.tensor([1, 2])`."""
        self.facts: list[tuple[Recipe, torch.Tensor]] = []

    def evaluate(self, view: View, from_inputs: bool = False) -> torch.Tensor | None:
        """The real tensor, or None if it depends on state or chance, or on inputs where that is not allowed."""
        if self._never_true(view):
            return torch.zeros(view.layout.shape, dtype=torch.bool)
        if (recipe := self.recipe(view, from_inputs)) is None:
            return None
        real = recipe.run({found.value: found.tensor for found in self._builder.outside.values()})
        if not recipe.sources <= self.literals:
            self.facts.append((recipe, real.clone()))
        return real

    def recipe(self, view: View, from_inputs: bool) -> Recipe | None:
        storages, homes = self._builder.storages, self._builder.values
        wanted, needed, size_bytes = {view.value}, [], 0
        inputs_bytes = sum(storage.size_bytes for storage in storages if storage.role is Role.INPUT)
        limit_bytes = MAX_BYTES + _INPUT_COPIES * inputs_bytes
        for operator in reversed(self._builder.operators):
            if wanted.intersection(operator.results):
                size_bytes += sum(storages[homes[value]].size_bytes for value in operator.makes)
                if operator.random or operator.once or size_bytes > limit_bytes:
                    return None
                wanted = wanted.difference(operator.results).union(operator.reads)
                needed.append(operator)
        if all(from_inputs and storages[homes[value]].role is Role.INPUT for value in wanted - self.literals):
            return Recipe(view, tuple(reversed(needed)), frozenset(wanted), homes)
        return None

    def _never_true(self, view: View) -> bool:
        """Whether this is `torch.rand([]) < 0`, which Hugging Face models test when layer drop is off."""
        operators = self._builder.operators
        if len(operators) < 2 or view.value not in operators[-1].makes or operators[-1].target != "aten.lt.Scalar":
            return False
        (drawn,) = views(operators[-1].call["args"])
        uniform = operators[-2].target == "aten.rand.default" and drawn.value in operators[-2].makes
        return uniform and decode(operators[-1].call["args"][1]) <= 0
