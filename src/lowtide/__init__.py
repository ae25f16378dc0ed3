"""Fit a PyTorch step in less memory without changing what it computes.

The names in `__all__` are the public interface. Everything in the subpackages may change.
"""

from typing import TYPE_CHECKING, Any

from lowtide.core.errors import BudgetError, CaptureError

if TYPE_CHECKING:
    from lowtide.runtime.step import optimize

__all__ = ["BudgetError", "CaptureError", "optimize"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Imports torch only for a program that needs it."""
    if name == "optimize":
        from lowtide.runtime.step import optimize

        return optimize
    raise AttributeError(f"module 'lowtide' has no attribute {name!r}")
