"""Follows the Python of a step, and turns the kernels that it issues into a graph."""
