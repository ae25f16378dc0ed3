"""The quickest way to call a kernel. A generated Python binding saves some microseconds over `torch.ops`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from lowtide import private
from lowtide.fusion.kernel import run_fused
from lowtide.ir.calls import FUSED
from lowtide.ir.tensors import real
from lowtide.runtime.instructions import Coefficient, Operand, Size


class _Reached(Exception):
    pass


class _Probe(private.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Reached(func, args, kwargs)


@dataclass(frozen=True)
class _AnyTensor:
    dims: int
    dtype: str


def quickest(kernel: private.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """A binding is used only if a dry run shows that it hands this kernel the very arguments that `torch.ops` does."""
    if str(kernel) == FUSED:
        return run_fused
    outline = _outline((args, tuple(kwargs.items())))
    return _quickest(kernel, outline, repr(outline))


@lru_cache(maxsize=8192)
def _quickest(kernel: private.OpOverload, outline: Any, _types: str) -> Callable[..., Any]:
    general = private.entry_point(kernel)
    with private.without_modes(), private.usual_dispatch(), private.below_autograd():
        args, kwargs = _dummy(outline[0]), {name: _dummy(item) for name, item in outline[1]}
        expected = _reached(general, args, kwargs)
        for binding in private.bindings(kernel) if expected else ():
            if _reached(binding, args, kwargs) == expected:
                return binding
    return general


def _outline(item: Any) -> Any:
    if isinstance(item, Operand):
        return _AnyTensor(len(item.view.layout.shape), item.view.layout.dtype)
    if isinstance(item, Size):
        return (3,) * len(item.example) if isinstance(item.example, tuple) else type(item.example)(3)
    if isinstance(item, Coefficient):
        return type(item.example)(3)
    return tuple(map(_outline, item)) if isinstance(item, tuple) else item


def _dummy(item: Any) -> Any:
    if isinstance(item, _AnyTensor):
        return torch.empty((1,) * item.dims, dtype=getattr(torch, item.dtype), device="cpu")
    return list(map(_dummy, item)) if isinstance(item, tuple) else real(item, _dummy, torch.default_generator)


def _reached(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> str | None:
    with suppress(TypeError, RuntimeError, ValueError, IndexError):
        try:
            private.push_mode(_Probe())
            function(*args, **kwargs)
        except _Reached as reached:
            return repr(private.tree_map_only(torch.Tensor, id, reached.args))
        finally:
            private.pop_mode(None)
    return None
