"""The quickest way to call a kernel. A generated Python binding saves some microseconds over `torch.ops`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from lowtide.capture import private
from lowtide.capture.calls import GeneratorNumber, View


class _Reached(Exception):
    pass


class _Probe(private.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Reached(func, args, kwargs)


def quickest(kernel: private.OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """A binding is used only if a dry run shows that it hands this kernel the very arguments that `torch.ops` does."""
    general = private.entry_point(kernel)
    args, kwargs = _dummy(args), {name: _dummy(item) for name, item in kwargs.items()}
    expected = _reached(general, args, kwargs)
    for binding in private.bindings(kernel) if expected else ():
        if _reached(binding, args, kwargs) == expected:
            return binding
    return general


def _dummy(item: Any) -> Any:
    if isinstance(item, View):
        return torch.empty((1,) * len(item.layout.shape), dtype=item.layout.dtype)
    if isinstance(item, GeneratorNumber):
        return torch.default_generator
    return list(map(_dummy, item)) if isinstance(item, list) else item


def _reached(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> str | None:
    with suppress(TypeError, RuntimeError, ValueError, IndexError):
        try:
            with _Probe():
                function(*args, **kwargs)
        except _Reached as reached:
            return repr(private.tree_map_only(torch.Tensor, id, reached.args))
    return None
