"""Marks functions that only kernels call. They are compiled and cached as part of their caller."""

from typing import cast

from numba.extending import register_jitable

from lowtide.solve.compiled import F


def subkernel(function: F) -> F:
    """Unlike a kernel, it gets no entry point from Python, which is slow to compile for a tuple of arrays."""
    return cast(F, register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function))
