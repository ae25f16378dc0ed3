"""Static packing: an offset for each buffer, so that buffers alive together never overlap and the arena is low."""

from lowtide.solve.pack.packer import Packing, fit, pack
from lowtide.solve.pack.problem import FREE, Problem, make_problem

__all__ = ["FREE", "Packing", "Problem", "fit", "make_problem", "pack"]
