"""What plans have really done since a checkpoint, and the copies that can take it back.

Small tensors are copied in memory. Large ones go to a file, and only in a call that may yet be refused for its budget:
one that has met work which no plan is known for.
"""

import weakref
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch

from lowtide import private
from lowtide.capture.tracker import Tracker, has_data, is_plain
from lowtide.device import homes
from lowtide.device.find import require_device
from lowtide.device.spill import SpillStore
from lowtide.ir.calls import Layout
from lowtide.ir.tensors import bytes_of, layout_of, span_of, tensor_in

KEPT_BYTES = 2**16
"""A tensor up to this size, such as a running mean, is copied in memory."""
MAX_FILED_BYTES = 2**30
_PIECE_BYTES = 2**24


@dataclass
class _Gradient:
    tensor: weakref.ref[torch.Tensor]
    storage: torch.UntypedStorage | None = None
    layout: Layout | None = None
    filed_bytes: int | None = None


class Applied:
    def __init__(self) -> None:
        self.writes: set[int] = set()
        """The positions of this segment's harmless writes that have run."""
        self.updates = self.updates_begun = self.update_count = 0
        self.may_be_refused = False
        self.has_lost_bytes = False
        """Something from before the checkpoint was written with no copy."""
        self.has_committed = False
        """In this segment, so no other plan can run it from its beginning."""
        self.keeps_commits = False
        """Whether the writes that commit in this segment have their copies too."""
        self.made: set[int] = set()
        """The addresses of the storages that earlier segments have made. They need no copy."""
        self._copies: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._settled = 0
        self._gradients: dict[int, _Gradient] = {}
        self._file, self._filed_bytes = SpillStore(require_device("cpu")), 0

    def keep(self, *tensors: torch.Tensor) -> None:
        """Before these are written."""
        for span in map(span_of, () if self.updates_begun else tensors):
            if len(span) <= KEPT_BYTES:
                self._copies.append((span, span.clone()))
            elif self._to_file(len(self._copies), span):
                self._copies.append((span, None))
            else:
                self.has_lost_bytes = True

    def commit(self, update_count: int) -> None:
        self.update_count, self.has_committed = update_count, True
        self.has_lost_bytes |= not self.keeps_commits

    def end_segment(self, tracker: Tracker) -> None:
        """While the guards still stand: each copy is to go back into the user's storage, and not into its holder."""
        new = self._copies[self._settled :]
        self._copies[self._settled :] = [(tracker.in_owner(span), copy) for span, copy in new]
        self._settled, self.writes, self.keeps_commits = len(self._copies), set(), False
        self.has_committed = False

    def put_back(self) -> None:
        for at, (span, copy) in reversed(list(enumerate(self._copies))):
            self._from_file(at, span) if copy is None else span.copy_(copy)

    def note_gradients(self, gradients: dict[int, torch.Tensor], hold: bool) -> None:
        """With `hold`, the bytes of one that the step drops stay until `release_dropped`."""
        for at, tensor in gradients.items():
            own = (private.storage_of(tensor), layout_of(tensor)) if hold and is_plain(tensor) else ()
            self._gradients[at] = _Gradient(weakref.ref(tensor), *own)

    def release_dropped(self) -> None:
        """When their memory is needed."""
        for at, each in self._gradients.items():
            if each.storage is not None and not private.tensor_count(each.storage) and has_data(each.storage):
                if self.may_be_refused and self._to_file(("gradient", at), bytes_of(each.storage)):
                    each.filed_bytes = each.storage.nbytes()
                each.storage = None

    def gradients(self) -> dict[int, torch.Tensor | None]:
        """Those that there were at the checkpoint, by the place of the parameter. None for one that is lost."""
        found = {at: each.tensor() for at, each in self._gradients.items()}
        for at, each in self._gradients.items():
            if found[at] is None and each.layout is not None:
                if each.filed_bytes is not None:
                    each.storage = torch.UntypedStorage(each.filed_bytes, device=each.layout.device)
                    self._from_file(("gradient", at), bytes_of(each.storage))
                found[at] = None if each.storage is None else tensor_in(each.storage, each.layout)
        return found

    def _to_file(self, key: Hashable, span: torch.Tensor) -> bool:
        if self.may_be_refused and self._filed_bytes + len(span) <= MAX_FILED_BYTES:
            self._filed_bytes += len(span)
            with suppress(OSError):  # a full disk is no reason to stop a step that may well fit
                for start, piece in _pieces(span):
                    self._file.write((key, start), piece.cpu())
                    self._file.settle((key, start))
                    if home := homes.home_of(private.storage_of(span)):
                        home.drop_pages()
                return True
        return False

    def _from_file(self, key: Hashable, span: torch.Tensor) -> None:
        for start, piece in _pieces(span):
            self._file.read((key, start), content := torch.UntypedStorage(piece.nbytes()))
            self._file.settle((key, start))
            piece.copy_(content)

    def close(self) -> None:
        self._copies, self._gradients = [], {}
        self._file.close()


def _pieces(span: torch.Tensor) -> Iterator[tuple[int, torch.UntypedStorage]]:
    """A GPU's bytes pass through the host a piece at a time."""
    storage, first = private.storage_of(span), int(span.storage_offset())
    for start in range(0, len(span), _PIECE_BYTES):
        yield start, storage[first + start : first + min(len(span), start + _PIECE_BYTES)]
