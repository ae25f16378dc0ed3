"""Decides which storages nobody else can see. Only kernels on those are put off.

A storage is *private* if PyTorch's allocator made it, or it is at home, or a private mapping of a checkpoint's file,
and only PyTorch's own tensors can reach it. Any other is *visible*: NumPy's memory, shared memory, and whatever
has a NumPy or DLPack view. When in doubt, it is visible.

References are counted before each call: those to the state, to the arguments, and to the other tensors that earlier
calls have used. The first call looks at all tensors, and a later one does only where the counts do not add up.
"""

import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import torch

from lowtide import private
from lowtide.capture.survey import ALL_EXPLAINED, Storage, Survey, Tensors, unexplained
from lowtide.capture.tracker import UNKNOWN, Origin, Tracker, has_data
from lowtide.device import homes
from lowtide.ir.tensors import checksum, layout_of, span_of

Reference = weakref.ref[torch.Tensor]
_LARGE_BYTES = 2**24
"""To copy a smaller tensor costs less than a survey does."""
_MAX_RECORDS = 2**14


@dataclass
class _Record:
    """What is remembered of one storage from call to call."""

    tensors: list[Reference] = field(default_factory=list)
    """Those in it that a call's state and arguments do not list."""
    verdicts: dict[tuple[int, int], bool] = field(default_factory=dict)
    """Whether a survey found it private, by the counts that only a survey explains."""
    is_mapped: bool | None = None
    copied_in: int | None = None
    """The latest call that did not list it, and took it for visible."""
    recurs: bool = False
    """Two such calls have."""


class Visibility:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._calls = tracker, 0
        self._records = weakref.WeakKeyDictionary[Storage, _Record]()
        self._listed: Collection[int] = ()
        self._bystanders: dict[int, list[Reference]] = {}
        """During the first call, the tensors of each private storage that it does not list, by its address."""
        self._loans: dict[int, list[Reference]] = {}
        """By the address of a private storage, the tensors that hold the views which this call has made of it."""
        self._news: deque[tuple[torch.Tensor, int | None]] = deque()
        self._viewed: list[tuple[torch.Tensor, int]] = []
        """What another thread has taken a view of after a node used it, with a checksum from that moment."""
        self.moving: set[int] = set()
        """The addresses of the storages that the plan spills."""

    def before_call(
        self,
        state: list[torch.Tensor],
        gradients: list[torch.Tensor],
        given: list[torch.Tensor],
        bound: Collection[int],
    ) -> None:
        """Tell the tracker which storages are private. PyTorch's own C++ holds the tensors whose ids are `bound`."""
        self._calls += 1
        self._tracker.forget_verdicts(False)
        known = {id(tensor): tensor for tensor in (*state, *given)}
        self._listed, groups = {*known, *map(id, gradients)}, defaultdict[Storage, Tensors](dict)
        for storage, record in self._records.items():
            others = _alive(record.tensors, storage)
            known |= {key: tensor for key, tensor in others.items() if key not in self._listed}
            if record.recurs and not others:
                groups[storage] = {}
        for tensors, holders in ((list(known.values()), 0), (gradients, 1)):
            for tensor in self._made_by_pytorch([tensors[at] for at in self._tracker.vouch(tensors, holders)]):
                groups[private.storage_of(tensor)][id(tensor)] = tensor
        if groups or self._calls == 1:
            self._settle(groups, {*map(id, (*state, *gradients))}, Counter(map(id, gradients)), bound)

    def _settle(
        self, groups: dict[Storage, Tensors], state: Collection[int], holders: Counter[int], bound: Collection[int]
    ) -> None:
        trusted, doubted = list[torch.Tensor](), list[Storage]()
        for storage, tensors in groups.items():
            if (counts := unexplained(storage, tensors, holders, bound)) == ALL_EXPLAINED:
                trusted += tensors.values()
            elif (verdict := (record := self._record(storage)).verdicts.get(counts)) is not None:
                trusted += tensors.values() if verdict else ()
            elif self._calls == 1 or record.recurs or any(key in state or _is_large(t) for key, t in tensors.items()):
                doubted.append(storage)
        if doubted or self._calls == 1:
            with closing(Survey(groups, bound, _MAX_RECORDS if self._calls == 1 else 0)) as survey:
                for storage in doubted:
                    is_private, record = survey.has_only_tensors(storage), self._record(storage)
                    tensors = survey.groups[storage] if is_private else groups[storage]
                    record.tensors = self._unlisted(tensors)
                    record.verdicts[unexplained(storage, tensors, holders, bound)] = is_private
                    trusted += tensors.values() if is_private else ()
                trusted += self._private_bystanders(survey, groups) if self._calls == 1 else ()
        self._tracker.judge(trusted, False)

    def _private_bystanders(self, survey: Survey, settled: Collection[Storage]) -> list[torch.Tensor]:
        others = [each for each in list(survey.groups) if each not in settled and survey.has_only_tensors(each)]
        found = self._made_by_pytorch([next(iter(survey.groups[storage].values())) for storage in others])
        for storage in map(private.storage_of, found):
            if tensors := self._unlisted(survey.groups[storage]):
                self._bystanders[private.address_of(storage)] = tensors
                if storage.nbytes() >= _LARGE_BYTES:  # a later call may be the first to use it
                    self._record(storage).tensors = tensors
        return found

    def _unlisted(self, tensors: Tensors) -> list[Reference]:
        return [weakref.ref(tensor) for key, tensor in tensors.items() if key not in self._listed]

    def after_call(self) -> None:
        self._bystanders, self._loans, self._news = {}, {}, deque()
        self.forget_segment()
        self._tracker.forget_verdicts(False)

    def visible_among(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        doubted = tensors if self._bystanders else map(tensors.__getitem__, self._tracker.unusual(tensors))
        return list(filter(self._is_visible, doubted))

    def _is_visible(self, tensor: torch.Tensor) -> bool:
        """For an operand. If it is from outside, later calls will count its references."""
        address, base = private.storage_address(tensor), private.base_of(tensor)
        if tensors := self._bystanders.pop(address, None):
            self._record(private.storage_of(tensor)).tensors = tensors
        if not self._tracker.status(tensor).visible:
            return False
        if address in self._loans:
            if not any(loan() is not None for loan in self._loans[address]):
                del self._loans[address]
                self._tracker.judge([tensor], False)
                return False
        elif {id(tensor), id(base)}.isdisjoint(self._listed) and self._made_by_pytorch([tensor]):
            record = self._record(private.storage_of(tensor))
            record.tensors = record.tensors or [weakref.ref(base)]
            record.recurs, record.copied_in = record.recurs or record.copied_in not in (None, self._calls), self._calls
        return True

    def lend(self, tensor: torch.Tensor, holder: torch.Tensor | None) -> None:
        """The step has made a view of it, which lasts as long as `holder`; or, with None, has taken its address."""
        address = private.storage_address(tensor)
        if holder is None:
            self._loans.pop(address, None)
        elif address in self._loans or not self._tracker.status(tensor).visible:
            self._loans.setdefault(address, []).append(weakref.ref(holder))
        self._tracker.judge([tensor], True)

    def lend_from_afar(self, tensor: torch.Tensor) -> None:
        """Called by another thread, which is about to use a view of it."""
        if private.storage_address(tensor) in self.moving:
            raise RuntimeError(
                "lowtide: a planned step is spilling this tensor. Take the view before or after the step"
            )
        with private.bare_dispatch(), private.without_torch_function():
            may_be_held = private.tensor_count(private.storage_of(tensor)) > 1
            self._news.append((span := span_of(tensor), checksum(span) if may_be_held else None))
        self._tracker.signal()

    def take_news(self) -> None:
        """Before the next node."""
        while self._news:
            span, content = self._news.popleft()
            self.lend(span, None)
            if content is not None and self._tracker.status(span).held:
                self._viewed.append((span, content))

    def written_through_view(self) -> int:
        """A storage that another thread has written to after a node used it; or `UNKNOWN`."""
        self.take_news()
        tracker = self._tracker
        viewed = [
            (span, tracker.in_holder(span), content) for span, content in self._viewed if tracker.status(span).held
        ]
        self._viewed = [(span, content) for span, own, content in viewed if own is span]  # the step will write the rest
        return next((tracker.find(span) for span, own, content in viewed if checksum(own) != content), UNKNOWN)

    def forget_segment(self) -> None:
        self._viewed, self.moving = [], set()

    def _record(self, storage: Storage) -> _Record:
        if storage not in self._records and len(self._records) >= _MAX_RECORDS:
            for old in [each for each in self._records if each.nbytes() < _LARGE_BYTES][: _MAX_RECORDS // 2]:
                del self._records[old]
        return self._records.setdefault(storage, _Record())

    def _made_by_pytorch(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Those that an allocator made, or that lie at home or in a private mapping of a file."""
        pairs = list(zip(tensors, self._tracker.origins(tensors), strict=True)) if tensors else []
        if homes.are_in_use():
            pairs = [(t, Origin.ALLOCATOR if homes.home_of(private.storage_of(t)) else origin) for t, origin in pairs]
        others = [(t, private.storage_of(t)) for t, origin in pairs if origin == Origin.OTHER and t.is_cpu]
        records = [
            (t, storage, self._record(storage))
            for t, storage in others
            if has_data(storage) and not storage.is_shared()
        ]
        if new := [(storage, record) for _, storage, record in records if record.is_mapped is None]:
            mappings = _private_file_mappings()
            for storage, record in new:
                record.is_mapped = any(storage.data_ptr() in mapping for mapping in mappings)
        mapped = [tensor for tensor, _, record in records if record.is_mapped]
        return mapped + [tensor for tensor, origin in pairs if origin == Origin.ALLOCATOR]


def is_mapped_from_file(storage: Storage) -> bool:
    """Privately, as a checkpoint's weights are."""
    could_be = storage.device.type == "cpu" and not storage.resizable()
    return could_be and any(private.data_address(storage) in mapping for mapping in _private_file_mappings())


def _private_file_mappings() -> Sequence[range]:
    rows = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
    spans = (span.split(b"-") for span, access, _, _, inode, *_ in rows if access == b"rw-p" and inode != b"0")
    return [range(int(start, 16), int(stop, 16)) for start, stop in spans]


def _alive(references: Iterable[Reference], storage: Storage) -> Tensors:
    tensors = (tensor for reference in references if (tensor := reference()) is not None)
    return {id(tensor): tensor for tensor in tensors if private.storage_of(tensor) is storage}


def _is_large(tensor: torch.Tensor) -> bool:
    return layout_of(tensor).span_bytes >= _LARGE_BYTES
