"""One search over recomputation, spills and order. `Search` is the way in; the rest are its parts."""

from lowtide.solve.remat.search import NEGLIGIBLE_SAVING, Search
from lowtide.solve.remat.tasks import Levers

__all__ = ["NEGLIGIBLE_SAVING", "Levers", "Search"]
