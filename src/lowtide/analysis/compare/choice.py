"""From a user's settings to the methods that will run, checked before any of them does."""

from collections.abc import Sequence
from typing import Any

from lowtide.analysis.compare.records import KINDS, Method, is_number
from lowtide.core.budget import parse_budget
from lowtide.core.errors import InputError, unknown

PEERS = ("checkpoint", "chunked")
"""As a budget, each is the warm peak that this method has just measured."""
_USUAL_BACKENDS = ("inductor", "aot_eager", "eager")


def choose_methods(
    methods: str | Sequence[str] = KINDS,
    budget: Any = None,
    spill: bool = False,
    timeout: float = 30,
    backend: str = "inductor",
    dynamic: bool = False,
    activation_memory_budget: float | Sequence[float] | None = None,
    exact: bool = True,
) -> list[Method]:
    """In the order of `KINDS`. A list of budgets, of either sort, gives a row for each."""
    kinds = [kind.strip() for kind in methods.split(",")] if isinstance(methods, str) else _listed(methods)
    for kind in kinds:
        if kind not in KINDS:
            raise unknown("method", kind, KINDS)
    for name, value in (("spill", spill), ("dynamic", dynamic), ("exact", exact)):
        if not isinstance(value, bool):
            raise InputError(f"{name} is {value!r}; it must be True or False")
    if not is_number(timeout) or timeout < 0:
        raise InputError(f"timeout is {timeout!r}; it must be a number of seconds")
    budgets, shares = _listed(budget), _listed(activation_memory_budget)
    if absent := [peer for peer in PEERS if peer in budgets and peer not in kinds]:
        raise InputError(f"the budget {absent[0]!r} is what that method measures; add it to the methods")
    rows = [
        Method("eager", "eager"),
        Method("checkpoint", "checkpoint"),
        Method("chunked", "chunked"),
        *(_compile(backend, dynamic, share) for share in shares),
        *(_lowtide(each, spill, timeout, exact) for each in budgets),
    ]
    return list({method.label: method for method in rows if method.kind in kinds}.values())


def _listed(given: Any) -> list[Any]:
    return (list(given) or [None]) if isinstance(given, list | tuple) else [given]


def _compile(backend: str, dynamic: bool, share: float | None) -> Method:
    if backend not in _USUAL_BACKENDS:  # only another name is worth importing torch for
        import torch

        if backend not in (known := torch.compiler.list_backends(exclude_tags=())):
            raise unknown("backend", backend, {*torch.compiler.list_backends(), *_USUAL_BACKENDS} & set(known))
    if share is not None and not (is_number(share) and 0 <= share <= 1):
        raise InputError(f"the activation memory budget is {share!r}; it must be a share from 0 to 1")
    if share is not None and backend == "eager":
        raise InputError("the backend 'eager' ignores an activation memory budget; choose inductor or aot_eager")
    label = f"compile {backend}" + " dynamic" * dynamic + ("" if share is None else f" {share:g}")
    return Method("compile", label, {"backend": backend, "dynamic": dynamic, "activation_memory_budget": share})


def _lowtide(budget: Any, spill: bool, timeout_s: float, exact: bool) -> Method:
    budget = None if str(budget).lower() == "none" else budget
    if budget not in PEERS:
        parse_budget(budget)
    budget = None if budget is None else str(budget)
    label = "lowtide" + (f" {budget}" if budget else "") + " spill" * spill + " inexact" * (not exact)
    return Method("lowtide", label, {"budget": budget, "spill": spill, "timeout": timeout_s, "exact": exact})
