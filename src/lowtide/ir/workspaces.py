"""Workspaces that no trace of PyTorch's allocator shows, because a kernel for the CPU takes them from C++ itself."""

from collections.abc import Sequence
from typing import Any

from lowtide.private import OpOverload


def hidden_bytes(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    return 0
