"""Factories for the benchmark's models that no library builds by name."""

import warnings
from typing import Any

from torch import nn


def transformer(**options: Any) -> nn.Module:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "enable_nested_tensor is True")  # the benchmark's inputs are not batch-first
        return nn.Transformer(**options)
