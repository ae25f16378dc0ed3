"""The systems and the releases of PyTorch that lowtide is tested on. Any other gets one error, before any work."""

import os
import re
import sys

from lowtide.core.errors import InputError

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 14)
"""As in pyproject.toml. lowtide reaches into PyTorch's private parts, which any release may change."""


def require_posix() -> None:
    """For any use, such as planning a stored graph."""
    if sys.platform == "win32" or not hasattr(os, "register_at_fork"):
        raise InputError(f"lowtide needs Linux, and cannot run on this platform ({sys.platform}). On Windows, use WSL")


def require_linux() -> None:
    """For running a step."""
    if sys.platform != "linux":
        raise InputError(f"lowtide can run a step only on Linux, and this platform is {sys.platform}")


def require_torch(version: str) -> None:
    if not OLDEST_TORCH <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST_TORCH:
        oldest, newest = (".".join(map(str, each)) for each in (OLDEST_TORCH, NEWEST_TORCH))
        raise InputError(
            f"lowtide works with PyTorch {oldest} to {newest}, and this is {version}. "
            f'Upgrade lowtide, or run: pip install "torch=={newest}.*"'
        )
