"""Finds the order of operators with the lowest peak, and a bound that holds for every order."""

from lowtide.solve.order.search import reorder

__all__ = ["reorder"]
