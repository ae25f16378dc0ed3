"""Records the launch of a Triton kernel as an operator, with the tensors that it writes, so that a plan can place it.

PyTorch finds those in the kernel's intermediate code. A launch that cannot be described runs at once on real bytes.
"""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from lowtide import private
from lowtide.capture.tracker import is_plain

_UNSEEN_EFFECTS = "tt.int_to_ptr", "tt.print"
"""With the first, it reaches tensors that are not among its arguments."""
_READ, _WRITTEN, _SIZE, _NUMBER, _FIXED = range(5)
_GRID = 3


class _Launch(NamedTuple):
    kernel: Any
    arguments: tuple[tuple[int, Any], ...]
    """For each, the operator's list that it is taken from; or `_FIXED`, and its type and value."""
    options: tuple[tuple[str, Any], ...]


_NAMES: dict[_Launch, str] = {}
_LAUNCHES: dict[str, _Launch] = {}


def classes() -> tuple[Any, Any] | None:
    """That of a kernel and that of a tuner, if the program has imported Triton."""
    triton = sys.modules.get("triton")
    return (triton.JITFunction, triton.runtime.Autotuner) if hasattr(triton, "JITFunction") and triton else None


class Described(NamedTuple):
    operands: tuple[Any, ...]
    compiled: Any
    """What the launch returns."""


def describe(kernel: Any, args: Sequence[Any], grid: Any, kwargs: dict[str, Any]) -> Described | None:
    options = tuple((name, item) for name, item in kwargs.items() if name not in kernel.arg_names)
    bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kernel.arg_names if name in kwargs})
    bound.apply_defaults()
    given: dict[str, Any] = dict(bound.arguments)
    if kernel.pre_run_hooks or not all(_is_simple(given[each.name], each.is_constexpr) for each in kernel.params):
        return None
    outline: Any = tuple(
        (torch.Tensor, item.dtype) if torch.is_tensor(item) else (type(item), item) for item in given.values()
    )
    if (found := _analysed(kernel, outline, options)) is None:
        return None
    written, compiled = found
    sizes = grid(given) if callable(grid) else grid
    lists: list[list[Any]] = [[], [], [int(size) for size in (*sizes, 1, 1)[:_GRID]], [], []]
    arguments = []
    for parameter, item in zip(kernel.params, given.values(), strict=True):
        kind = _FIXED if parameter.is_constexpr else {int: _SIZE, float: _NUMBER}.get(type(item), _FIXED)
        kind = (_WRITTEN if parameter.name in written else _READ) if torch.is_tensor(item) else kind
        lists[kind].append(item)
        arguments.append((kind, (type(item), item) if kind == _FIXED else None))
    launch = _Launch(kernel, tuple(arguments), options)
    _LAUNCHES[name := _NAMES.setdefault(launch, f"{kernel.__name__} {len(_NAMES)}")] = launch
    return Described((name, *lists[:_FIXED]), compiled)


def _is_simple(item: Any, is_constant: bool) -> bool:
    if torch.is_tensor(item):
        return is_plain(item) and not (is_constant or item.is_conj() or item.is_neg())
    if is_constant:
        return not isinstance(item, list | dict | tuple)
    return item is None or type(item) in (bool, float) or (type(item) is int and abs(item) < 2**62)


@lru_cache(maxsize=4096)
def _analysed(kernel: Any, outline: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[set[str], Any] | None:
    """The names of the tensors that it writes, and the compiled kernel. The answer may depend on any number."""
    stand_ins = [torch.empty(0, dtype=item, device="cpu") if kind is torch.Tensor else item for kind, item in outline]
    try:
        code, written = private.triton_effects(kernel, dict(zip(kernel.arg_names, stand_ins, strict=True)))
    except Exception:  # noqa: BLE001  (the real launch then gives eager's result, or eager's error)
        return None
    if any(effect in code for effect in _UNSEEN_EFFECTS):
        return None
    return written, kernel.warmup(*(item for _, item in outline), grid=(1,), **dict(options))


def _launch(
    name: str, read: Sequence[Any], written: Sequence[Any], sizes: Sequence[int], numbers: Sequence[float]
) -> None:
    kernel, arguments, options = _LAUNCHES[name]
    lists = list(map(iter, (read, written, sizes[_GRID:], numbers)))
    given = [fixed[1] if kind == _FIXED else next(lists[kind]) for kind, fixed in arguments]
    kernel.run(*given, grid=tuple(sizes[:_GRID]), warmup=False, **dict(options))


_LIBRARY = torch.library.Library("lowtide", "FRAGMENT")
_LIBRARY.define("triton(str launch, Tensor[] read, Tensor(a!)[] written, SymInt[] sizes, float[] numbers) -> ()")
_LIBRARY.impl("triton", _launch, "CompositeExplicitAutograd")
torch.library.register_fake("lowtide::triton", lambda *_: None, lib=_LIBRARY)
OPERATOR: Callable[..., None] = private.entry_point(torch.ops.lowtide.triton.default)
