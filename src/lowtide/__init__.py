"""Fit a PyTorch step in less memory without changing what it computes."""

__version__ = "0.1.0"
