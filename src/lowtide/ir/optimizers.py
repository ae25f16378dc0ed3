"""What is known about the optimizers of `torch.optim`, and scratch copies of them.

Each of these updates every parameter on its own. So any subset can be updated at a time, with the same bits.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

import torch
from torch.optim import Optimizer

from lowtide import private
from lowtide.core.graph import allocation_bytes
from lowtide.ir.calls import Layout, Named
from lowtide.ir.tensors import layout_of

_ELEMENTWISE = "SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop", "ASGD"
_SEPARABLE = {getattr(torch.optim, name) for name in (*_ELEMENTWISE, "Adafactor", "Muon")}
_SCRATCH_ELEMENTS = {"cpu": 2**16, "cuda": 2**20}
"""Enough for an update's time to be more than its launches."""


def is_separable(optimizer: Optimizer) -> bool:
    is_known = type(optimizer) in _SEPARABLE and private.step_slot(type(optimizer)) is not None
    return is_known and not optimizer.defaults.get("differentiable")


def is_elementwise(name: str) -> bool:
    """Whether the class of this name updates each element on its own."""
    return name in _ELEMENTWISE


def splits_alike(group: dict[str, Any], parameters: Sequence[Any], state: dict[Any, dict[str, Any]]) -> bool:
    """Whether any few of these parameters get the kernels that all of them together would.

    On a GPU, one odd tensor takes the whole list off the foreach kernels, and the others round differently.
    """
    if group.get("fused") or group.get("foreach") is False or not any(each.is_cuda for each in parameters):
        return True
    return all(
        each.is_cuda and type(each) in (torch.Tensor, torch.nn.Parameter) and _is_regular(each, state.get(each, {}))
        for each in parameters
    )


def _is_regular(parameter: Any, state: dict[str, Any]) -> bool:
    others = [parameter.grad, *(item for item in state.values() if torch.is_tensor(item) and item.dim())]
    if parameter.is_contiguous() and all(each.is_contiguous() for each in others):
        return True
    layout = layout_of(parameter)._replace(offset=0)
    alike = all(layout_of(each).addressing().stride == layout.addressing().stride for each in others)
    return alike and layout.addressing() == layout.dense_as(layout.shape).addressing()


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    """A copy, which later changes to the group do not reach."""
    found = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    return {key: list(value) if type(value) is list else value for key, value in found.items()}


def deciding_options(group: dict[str, Any]) -> Named:
    """The options that can choose a code path. The learning rate is left out, so changing it reuses the plan."""
    found = ((key, _plain(value)) for key, value in options_of(group).items() if "lr" not in key.split("_"))
    return tuple((key, value) for key, value in found if value is not NotImplemented)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        parts = tuple(map(_plain, value))
        return NotImplemented if any(part is NotImplemented for part in parts) else parts
    if isinstance(value, float):
        return float(value)
    return value if value is None or isinstance(value, int | str) else NotImplemented


def code_path(options: Any) -> Any:
    """The same options with each float as whether it is zero: a schedule may change any of them."""
    if isinstance(options, tuple):
        return tuple(map(code_path, options))
    return ("float", bool(options)) if isinstance(options, float) else options


def scratch_step(name: str, options: Named, layouts: Sequence[Layout]) -> tuple[Optimizer, Callable[[], object]]:
    """An optimizer of this class over new parameters, each with a gradient; and its step, which calls no hooks."""
    kind, parameters = getattr(torch.optim, name), []
    for layout in layouts:
        order = sorted(range(len(layout.shape)), key=lambda dim: -layout.stride[dim])
        parameter = torch.empty_permuted(layout.shape, order, dtype=getattr(torch, layout.dtype), device=layout.device)
        parameter.fill_(0.5).grad = torch.full_like(parameter, 0.25)
        parameters.append(parameter)
    optimizer = kind([{"params": parameters, **dict(options)}])  # a group's own options are not validated
    return optimizer, lambda: private.unhooked_step(kind)(optimizer)


def probe_rows(layout: Layout, probe: Callable[[Layout], list[int]]) -> list[int]:
    """The sizes that `probe` gives for this layout; from three small ones, where sizes grow evenly with the rows."""
    elements, kind = math.prod(layout.shape), layout.device.partition(":")[0]
    few = _SCRATCH_ELEMENTS[kind]
    rows = max(2, few * layout.shape[0] // elements) if elements > 16 * few else 0
    if rows:  # whole units of the allocator, so that its rounding does not look uneven
        unit_bytes = allocation_bytes(1, kind)
        rows += -rows % (unit_bytes // math.gcd(unit_bytes, elements // layout.shape[0] * layout.item_bytes))
    if rows and 6 * rows < layout.shape[0]:
        one, two, three = (probe(layout._replace(shape=(n * rows, *layout.shape[1:]))) for n in (1, 2, 3))
        even = len(one) == len(two) == len(three) and all(
            a + c == 2 * b for a, b, c in zip(one, two, three, strict=True)
        )
        if even:
            return [a - (a - b) * (layout.shape[0] - rows) // rows for a, b in zip(one, two, strict=True)]
    return probe(layout)


def probe_update(name: str, options: Named, layout: Layout) -> tuple[dict[str, Layout], bool]:
    """The layout of each state tensor that an update makes for such a parameter, and whether it writes the gradient."""
    return _probed(name, _typical(options), layout, torch.get_default_dtype())


def _typical(options: Any) -> Any:
    """Options with the same code path, whatever a schedule does to their floats."""
    if isinstance(options, tuple):
        return tuple(map(_typical, options))
    return math.copysign(0.5, options) if isinstance(options, float) and options else options


@lru_cache(maxsize=4096)
def _probed(name: str, options: Named, layout: Layout, _: torch.dtype) -> tuple[dict[str, Layout], bool]:
    found: dict[str, Layout] = {}
    wrote = []

    def sizes(small: Layout) -> list[int]:
        optimizer, step = scratch_step(name, options, [small])
        (parameter,) = optimizer.param_groups[0]["params"]
        before = private.version(parameter.grad)
        step()
        wrote.append(private.version(parameter.grad) != before)
        found.update({key: layout_of(x) for key, x in optimizer.state[parameter].items() if torch.is_tensor(x)})
        return [number for each in found.values() for number in (*each.shape, *each.stride)]

    with private.without_modes(), torch.inference_mode(False), private.usual_dispatch():
        numbers = iter(probe_rows(layout, sizes))
    for key, small in found.items():
        shape, stride = (tuple(islice(numbers, len(small.shape))) for _ in range(2))
        found[key] = small._replace(shape=shape, stride=stride)
    return found, any(wrote)
