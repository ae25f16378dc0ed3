"""Fit a PyTorch step in less memory without changing what it computes.

The names in `__all__` are the public interface. Everything in the subpackages may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowtide.core.errors import BudgetError, CaptureError, InputError
from lowtide.core.support import require_posix as _require_posix
from lowtide.core.support import require_torch as _require_torch

if TYPE_CHECKING:
    from lowtide.analysis.compare import compare
    from lowtide.analysis.fit import fit
    from lowtide.analysis.profile import profile
    from lowtide.integrations import attach
    from lowtide.runtime.offload import offload
    from lowtide.runtime.step import optimize

__all__ = ["BudgetError", "CaptureError", "InputError", "attach", "compare", "fit", "offload", "optimize", "profile"]
__version__ = "0.1.0"

_HOMES = {
    "attach": "integrations",
    "compare": "analysis.compare",
    "fit": "analysis.fit",
    "offload": "runtime.offload",
    "optimize": "runtime.step",
    "profile": "analysis.profile",
}


def __getattr__(name: str) -> Any:
    """Imports torch only for a program that needs it."""
    if name not in _HOMES:
        raise AttributeError(f"module 'lowtide' has no attribute {name!r}")
    _require_posix()
    _require_torch(import_module("torch").__version__)
    return getattr(import_module(f"lowtide.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
