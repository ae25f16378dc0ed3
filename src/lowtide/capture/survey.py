"""Accounts for every reference to a storage, so that one which is left over shows a NumPy or DLPack view.

Counts are exact only while no operator runs, since an operator's arguments are references too.
"""

import gc
import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import compress
from operator import attrgetter
from typing import Any

import torch

from lowtide import private
from lowtide.capture.tracker import is_plain

Storage = torch.UntypedStorage
Tensors = dict[int, torch.Tensor]
"""By id."""
ALL_EXPLAINED = 0, 0


def unexplained(storage: Storage, tensors: Tensors, holders: Counter[int], bound: Collection[int]) -> tuple[int, int]:
    """How many tensors it has beside these and their bases, and how many references those have beside Python's, their
    views' and their `holders`. References to the tensors whose ids are `bound` are all PyTorch's own."""
    bases = [base for each in tensors.values() if (base := private.base_of(each)) is not each]
    views = Counter(map(id, bases))
    every = tensors | {id(base): base for base in bases if private.storage_of(base) is storage}
    extra = (private.reference_count(t) - 1 - views[key] - holders[key] for key, t in every.items() if key not in bound)
    return private.tensor_count(storage) - len(every), sum(max(0, count) for count in extra)


class Survey:
    """The tensors that Python or autograd holds in some storages. It takes time in proportion to Python's objects."""

    def __init__(self, known: Mapping[Storage, Tensors], bound: Collection[int], others: int) -> None:
        """It covers the `known` storages, and those of so many other tensors, the largest first."""
        self._objects, self._bound, kinds = gc.get_objects(), bound, [torch.Tensor]
        for kind in kinds:  # it grows
            kinds += type.__subclasses__(kind)
        self._kinds = {kind for kind in kinds if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__}
        self.groups, self._holders = defaultdict[Storage, Tensors](dict), Counter[int]()
        self._has_searched_graphs = False
        for tensor in [each for group in known.values() for each in group.values()]:
            self._add(tensor)
        self._known = {key for group in self.groups.values() for key in group}
        tensors = list(filter(private.has_storage, self._tensors_among(self._objects)))
        learners = list(filter(attrgetter("requires_grad"), tensors))
        largest = heapq.nlargest(others, tensors, key=private.TensorBase.numel)
        wanted = {*map(private.address_of, known), *map(private.storage_address, largest)}
        for tensor in (*compress(tensors, map(wanted.__contains__, map(private.storage_address, tensors))), *learners):
            self._add(tensor)

    def close(self) -> None:
        """It is among the objects that it lists, so it would keep them all alive until the next collection."""
        self._objects.clear()

    def _tensors_among(self, objects: list[object]) -> list[Any]:
        return list(compress(objects, map(self._kinds.__contains__, map(type, objects))))

    def _add(self, tensor: torch.Tensor) -> None:
        if is_plain(tensor) and id(tensor) not in (group := self.groups[private.storage_of(tensor)]):
            group[id(tensor)] = tensor
            self._add(private.base_of(tensor))
            with suppress(RuntimeError):  # a view whose history autograd has lost
                if (tensor.is_leaf or tensor.retains_grad) and (gradient := tensor.grad) is not None:
                    self._holders[id(gradient)] += 1
                    self._add(gradient)

    def has_only_tensors(self, storage: Storage) -> bool:
        """Whether nothing but PyTorch's own tensors can reach it."""
        group = self.groups[storage]
        if unexplained(storage, group, self._holders, self._bound) != ALL_EXPLAINED:
            self._search_graphs()
            if unexplained(storage, group, self._holders, self._bound) != ALL_EXPLAINED:
                return False
        if storage.resizable() or len(group) == 1 or group.keys() <= self._known:
            return True
        # `numpy()` leaves a storage unresizable, and gives the array a tensor of its own, which nothing else holds.
        strangers = (key for key, each in group.items() if private.reference_count(each) == 1)
        return all(key in self._known or key in self._contained for key in strangers)

    def _search_graphs(self) -> None:
        if self._has_searched_graphs:
            return
        self._has_searched_graphs, nodes = True, []
        for tensor in [each for group in self.groups.values() for each in group.values()]:
            with suppress(RuntimeError):
                nodes.append(tensor.grad_fn)
                self._holders[id(tensor)] += private.reference_count(tensor) > 1 and private.has_accumulator(tensor)
        for saved in private.saved_behind(nodes):
            if saved.unpack_hook is None and isinstance(data := saved.data, torch.Tensor):
                self._holders[id(data)] += 1
                self._add(data)

    @cached_property
    def _contained(self) -> set[int]:
        """The ids of the tensors that some object of Python's refers to."""
        shares = (self._objects[at : at + 10_000] for at in range(0, len(self._objects), 10_000))
        return {id(tensor) for share in shares for tensor in self._tensors_among(gc.get_referents(*share))}
