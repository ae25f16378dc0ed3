"""What is known about operators from other libraries.

Such an operator may be put off, measured and repeated only if it is *pure*: its results and its writes follow from its
arguments. A native kernel is taken to be so if its author has given it a fake kernel, as `torch.compile` does. A kernel
in Python is read: it is pure if all that it names is PyTorch, arithmetic, native code, or other such Python.
"""

import dis
import gc
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from lowtide import private
from lowtide.private import OpOverload

OWN = "aten", "prims", "lowtide"
_KNOWN = re.compile(r"bitsandbytes|torchvision|torchao|flash_attn.*|xformers.*")
"""Libraries whose kernels are pure, though some keep handles or tables in Python."""
_COMMUNICATES = re.compile(
    r"c10d|symm_mem|dtensor|fsdp|nccl|all_?(reduce|gather|to_all)|reduce_?scatter|barrier|parallel", re.I
)
_HARMLESS_PACKAGES = {"torch", "triton", "einops", "math", "cmath", "operator", "_operator", "itertools", "typing"}
_STATEFUL = re.compile(r"distributed|random|seed|rng|generator|_C\._set|\.(set_|save|load|backends)", re.I)
_DRAWS = re.compile(
    r"rand|bernoulli|normal|uniform|dropout|multinomial|poisson|exponential|geometric|cauchy|gumbel|rrelu|sample_?$|^init$"
)
"""Names of what draws random numbers. A branch may hide the draw from a run on scratch data."""
_HARMLESS_BUILTINS = {
    *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "filter", "float", "int", "isinstance", "len"),
    *("list", "map", "max", "min", "pow", "range", "reversed", "round", "slice", "sorted", "str", "sum", "tuple"),
    *("type", "zip"),
}
_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_STORES = "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME"
_WRAPPERS = f"{Path(torch.__file__).parent}/", f"{Path(private.__file__).parent}/", "<frozen"


class Kind(Enum):
    """From the best."""

    PYTORCH = auto()
    """Pure, and made of PyTorch's operators, which raise an error for any bad data."""
    NATIVE = auto()
    """Pure, with code of its own, which may trust its integers."""
    IMPURE = auto()


_kinds: dict[tuple[OpOverload, bool], Kind] = {}


def is_foreign(operator: OpOverload) -> bool:
    return operator.namespace not in OWN


def has_dropout_rate(operator: OpOverload) -> bool:
    return any(argument.name == "dropout_p" for argument in private.schema(operator).arguments)


def communicates(operator: OpOverload) -> bool:
    return is_foreign(operator) and bool(_COMMUNICATES.search(str(operator)))


def joins_ranks(operator: OpOverload) -> bool:
    """Whether it is a collective in which every rank of its group takes part."""
    return operator.namespace in ("c10d", "_c10d_functional") and not re.search("send|recv|wait|wrap", str(operator))


def kind_of(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Kind:
    """The arguments only choose the kernel. It is not run."""
    if not is_foreign(operator):
        return Kind.IMPURE if operator is torch.ops.aten.from_file.default else Kind.PYTORCH
    on_gpu = any(isinstance(each, torch.Tensor) and each.is_cuda for each in private.tree_leaves((args, kwargs)))
    if (operator, on_gpu) not in _kinds:
        _kinds[operator, on_gpu] = _examined(operator, args, kwargs)
    return _kinds[operator, on_gpu]


def _examined(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Kind:
    returns = private.schema(operator).returns
    gives_tensors = all(
        "Tensor" in str(each.type) and (not each.alias_info or each.alias_info.is_write) for each in returns
    )
    if communicates(operator) or private.has_effects(operator) or not gives_tensors:
        return Kind.IMPURE
    if _KNOWN.fullmatch(operator.namespace):
        return Kind.NATIVE
    if private.has_native_kernel(operator):
        return Kind.NATIVE if not returns or private.has_fake_kernel(operator) else Kind.IMPURE
    if (entry := _entry_frame(operator, args, kwargs)) is None:
        return Kind.IMPURE
    code, names, given = entry
    arguments = [given[name] for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    lists = [sum(isinstance(each, list | dict) for each in items) for items in (arguments, (*args, *kwargs.values()))]
    if lists[0] > lists[1] or not all(isinstance(x, (*_PLAIN, torch.Tensor)) for x in private.tree_leaves(arguments)):
        return Kind.IMPURE  # it is a method, or keeps something in a default
    return _Reader(has_dropout_rate(operator)).code(code, names, given)


class _Entered(BaseException):
    pass


def _entry_frame(
    operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[CodeType, dict[str, Any], dict[str, Any]] | None:
    """The code, globals and locals of its kernel. The dispatcher does not give a kernel back, so this calls the
    operator and stops it on its first line. A thread of its own leaves the user's profiler in place."""
    found: list[Any] = []

    def stop(frame: FrameType, event: str, _: object) -> None:
        file = frame.f_code.co_filename
        if event == "call" and not file.startswith(_WRAPPERS) and not _is_standard(frame.f_globals):
            found.append((frame.f_code, frame.f_globals, dict(frame.f_locals)))
            raise _Entered

    def call() -> None:
        empty = private.tree_map_only(torch.Tensor, _empty_like, (args, kwargs))
        with suppress(_Entered, Exception), private.below_autograd():
            sys.setprofile(stop)
            private.entry_point(operator)(*empty[0], **empty[1])

    collects = gc.isenabled()
    gc.disable()  # a finalizer would be taken for the kernel
    try:
        (thread := threading.Thread(target=call)).start()
        thread.join()
    finally:
        if collects:
            gc.enable()
    return found[0] if found else None


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def _is_standard(names: Mapping[str, Any]) -> bool:
    return str(names.get("__name__")).partition(".")[0] in sys.stdlib_module_names


class _Reader:
    """Finds the worst of all that a function names, and of all that those name."""

    def __init__(self, may_draw: bool) -> None:
        self._seen, self._may_draw = set[int](), may_draw

    def code(self, code: CodeType, names: Mapping[str, Any], cells: Mapping[str, Any]) -> Kind:
        free = {name: cells.get(name, self) for name in code.co_freevars}
        return max(self._named(code, names, free), key=lambda kind: kind.value, default=Kind.PYTORCH)

    def _named(self, code: CodeType, names: Mapping[str, Any], free: Mapping[str, Any]) -> Iterator[Kind]:
        if not self._may_draw and any(map(_DRAWS.search, code.co_names)):
            yield Kind.IMPURE
        steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            is_free = "DEREF" in step.opname and step.argval in free
            if step.opname in _STORES or (is_free and step.opname != "LOAD_DEREF"):
                yield Kind.IMPURE
            elif step.opname == "LOAD_GLOBAL" and step.argval not in names:
                is_harmless = step.argval in _HARMLESS_BUILTINS or step.argval.endswith("Error")
                yield Kind.PYTORCH if is_harmless else Kind.IMPURE
            elif step.opname == "LOAD_GLOBAL" or is_free:
                item, path = (free if is_free else names)[step.argval], step.argval
                for after in steps[at + 1 :]:
                    if after.opname not in ("LOAD_ATTR", "LOAD_METHOD") or not isinstance(item, ModuleType):
                        break
                    item, path = getattr(item, after.argval, self), f"{item.__name__}.{after.argval}"
                is_constant = not is_free and path.isupper() and "-packages/" in code.co_filename
                yield Kind.PYTORCH if is_constant and isinstance(item, _PLAIN) else self._object(item, path)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from self._named(inner, names, free)

    def _object(self, item: Any, path: str) -> Kind:
        if isinstance(item, private.OPERATORS):
            return self._operator(private.namespace_of(item))
        if isinstance(item, torch.dtype | torch.layout | torch.memory_format) or path in (
            "math.pi",
            "math.inf",
            "math.e",
        ):
            return Kind.PYTORCH
        if isinstance(item, partial) or not (callable(item) or type(item).__module__.startswith("triton")):
            return Kind.IMPURE
        is_plain = isinstance(item, FunctionType | BuiltinFunctionType | type)
        home = str((item if is_plain else type(item)).__module__)
        if (package := home.partition(".")[0]) in _HARMLESS_PACKAGES:
            if _STATEFUL.search(f"{home}.{getattr(item, '__name__', '')}") or not (is_plain or package == "triton"):
                return Kind.IMPURE
            return Kind.NATIVE if package == "triton" else Kind.PYTORCH
        if package in (*sys.stdlib_module_names, "numpy", "None"):
            return Kind.IMPURE
        if isinstance(item, BuiltinFunctionType):
            return Kind.NATIVE
        return self._function(item) if isinstance(item, FunctionType) else Kind.IMPURE

    @staticmethod
    def _operator(namespace: str) -> Kind:
        return Kind.PYTORCH if namespace in OWN else Kind.NATIVE if _KNOWN.fullmatch(namespace) else Kind.IMPURE

    def _function(self, function: FunctionType) -> Kind:
        if id(function) in self._seen:
            return Kind.PYTORCH
        self._seen.add(id(function))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if not all(isinstance(each, _PLAIN) for each in defaults):
            return Kind.IMPURE
        cells = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                cells[name] = cell.cell_contents
        return self.code(function.__code__, function.__globals__, cells)
