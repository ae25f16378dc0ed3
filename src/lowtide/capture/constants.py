"""Works out, during a recording, the small tensors that are the same at every call, such as lengths from `arange`."""

from typing import Any

import torch

from lowtide.capture.builder import Builder
from lowtide.capture.calls import GeneratorNumber, View, arguments, decode, find_operator, flat_results, views

MAX_BYTES = 16 * 2**20


class Constants:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self.literals: dict[int, torch.Tensor] = {}
        """Initial values that the step's own Python spelled out, such as `torch.tensor([1, 2])`."""

    def evaluate(self, view: View) -> torch.Tensor | None:
        """The real tensor, or None if it depends on inputs, state or chance."""
        if self._never_true(view):
            return torch.zeros(view.layout.shape, dtype=torch.bool)
        operators, homes = self._builder.operators, self._builder.values
        wanted, needed, size_bytes = {view.value}, [], 0
        for operator in reversed(operators):
            if wanted.intersection(operator.results):
                size_bytes += sum(self._builder.storages[homes[value]].size_bytes for value in operator.makes)
                if operator.random or operator.once or size_bytes > MAX_BYTES:
                    return None
                wanted = wanted.difference(operator.results).union(operator.reads)
                needed.append(operator)
        if not wanted <= self.literals.keys():
            return None
        storages = {homes[value]: self.literals[value].untyped_storage() for value in wanted}

        def resolve(found: View | GeneratorNumber) -> Any:
            assert isinstance(found, View)
            return found.layout.view(storages[homes[found.value]])

        for operator in reversed(needed):
            args, kwargs = arguments(operator.call, resolve)
            results = flat_results(find_operator(operator.target)(*args, **kwargs))
            for made, tensor in zip(decode(operator.call["results"]), results, strict=True):
                if made is not None:
                    storages[homes[made.value]] = tensor.untyped_storage()
        return resolve(view)

    def _never_true(self, view: View) -> bool:
        """Whether this is `torch.rand([]) < 0`, which Hugging Face models test when layer drop is off."""
        operators = self._builder.operators
        if len(operators) < 2 or view.value not in operators[-1].makes or operators[-1].target != "aten.lt.Scalar":
            return False
        (drawn,) = views(operators[-1].call["args"])
        uniform = operators[-2].target == "aten.rand.default" and drawn.value in operators[-2].makes
        return uniform and decode(operators[-1].call["args"][1]) <= 0
