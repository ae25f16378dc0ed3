"""Typed calls, and what is known about each PyTorch operator. `calls` and `encoding` need no torch."""
