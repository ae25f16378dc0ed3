"""How the ranks of a step agree: on a profile and a plan, on what a call communicates, and on a refusal.

They talk through the process group's store, never through the group. So nothing here can be paired with one of the
user's collectives, or waits for a GPU. They synchronize in numbered rounds, to which each rank brings one note.
Every call that communicates has a round before it changes any state, and a refusal is brought to the next.
"""

import json
import time
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from torch import distributed

from lowtide.core import interrupts
from lowtide.core.errors import BudgetError, CaptureError, LowtideError
from lowtide.distributed import reducer

PATIENCE_S = 60.0
"""How long a rank that refuses waits for the others to hear of it. They may not be in the step at all."""
_LEAST_TIMEOUT_S = 1800.0
"""The group's own timeout is meant for a collective, and another rank may be planning."""
_KNOWN: "weakref.WeakKeyDictionary[Any, StoreAgreement]" = weakref.WeakKeyDictionary()


class Agreement:
    """Among the ranks of a step. This class is for a single rank, which has nobody to ask."""

    def once(self, key: str, work: Callable[[], Any], pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> Any:
        return work()

    def results_of_other_ranks(self, topic: str, key: str) -> list[Any]:
        return []

    def least(self, size_bytes: int) -> int:
        return size_bytes

    def agree(self, collectives: str) -> None:
        pass

    def notes_of(self, note: dict[str, Any]) -> list[dict[str, Any]]:
        return [note]

    def disagreement(self) -> CaptureError:
        return CaptureError(
            "the ranks would communicate differently in this call. Every rank must give gradients to the same "
            "parameters in the same order, synchronize them in the same calls, and call the same collectives."
        )

    def sharing_refusals(self, on_all_ranks: Callable[[], None], all_come: bool) -> AbstractContextManager[None]:
        return nullcontext()


def agreement_in(group: Any) -> Agreement:
    if group.size() == 1 or not distributed.is_initialized():
        return Agreement()
    if group not in _KNOWN:
        _KNOWN[group] = StoreAgreement(
            reducer.store_of(group), group.rank(), distributed.get_process_group_ranks(group)
        )
        weakref.finalize(group, _KNOWN[group].leave)
    return _KNOWN[group]


class StoreAgreement(Agreement):
    def __init__(self, store: Any, position: int, ranks: list[int]) -> None:
        self._store = self._lobby = distributed.PrefixStore("lowtide", store)
        self._token, self._round = uuid.uuid4().hex, 0
        self._old_farewell = self._lobby.get("left") if self._lobby.check(["left"]) else None
        self._position, self._ranks = position, ranks
        self._timeout_s = max(store.timeout.total_seconds(), _LEAST_TIMEOUT_S)
        self._last_refusal = ""
        self._out_of_step = False
        self._all_refused: bool | None = None
        """Whether every rank knows of the present error; None if it has not been brought to a round."""

    def once(self, key: str, work: Callable[[], Any], pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> Any:
        """The first rank to ask does the work, and the others take its result."""
        try:
            if not self._connect(self._timeout_s):
                return work()
            first = self._store.add(f"claim/{key}", 1) == 1
        except distributed.DistError:  # the store's host has ended, and this call may need no other rank
            return work()
        if not first:
            answer = self._get(f"answer/{key}") if self._await(f"answer/{key}", self._timeout_s) else {}
            return unpack(answer["result"]) if answer else work()
        answer = {}
        try:
            result = work()
            answer = {"result": pack(result)}
        finally:
            self._set(f"answer/{key}", answer)
        return result

    def results_of_other_ranks(self, topic: str, key: str) -> list[Any]:
        """A round while planning. The packed results of `once` that ranks have for this topic, by rank."""
        notes = self._synchronize({"planning": topic, "key": key})
        answers = [self._get(f"answer/{note['key']}") for _, note in notes if note.get("planning") == topic]
        return [answer["result"] for answer in answers if "result" in answer]

    def least(self, size_bytes: int) -> int:
        """A round before the first call."""
        return min(note.get("room_bytes", size_bytes) for _, note in self._synchronize({"room_bytes": size_bytes}))

    def agree(self, collectives: str) -> None:
        """Return once every rank has a plan, and all of those plans communicate alike."""
        if len(notes := self._after_planning({"collectives": collectives})) > 1:
            self._all_refused = True
            raise CaptureError(
                f"ranks {notes[0][0]} and {notes[1][0]} would communicate differently in this call. Every rank must "
                "give gradients to the same parameters in the same order (also with find_unused_parameters), "
                "use no_sync in the same calls, and call the same collectives."
            )

    def notes_of(self, note: dict[str, Any]) -> list[dict[str, Any]]:
        """Each distinct one, in the same order on all ranks."""
        return [each for _, each in self._after_planning(note)]

    def disagreement(self) -> CaptureError:
        """For all ranks to raise after the same round."""
        self._all_refused = True
        return super().disagreement()

    def _after_planning(self, note: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
        notes = self._synchronize(note)
        while any("planning" in each for _, each in notes):
            notes = self._synchronize(note)
        self._last_refusal = ""
        return notes

    @contextmanager
    def sharing_refusals(self, on_all_ranks: Callable[[], None], all_come: bool) -> Iterator[None]:
        """A refusal in here is raised on every rank. `on_all_ranks` runs if they all took part.

        `all_come` says that every rank makes these calls, as under a trainer, so they are worth a longer wait.
        """
        self._all_refused = None
        try:
            yield
        except LowtideError as error:
            if self._all_refused is None and not self._out_of_step:
                text = str(error)
                self._last_refusal = f" after this refusal: {text}"
                note = {"refusal": text, "minimum_bytes": getattr(error, "minimum_bytes", None)}
                with suppress(distributed.DistError):
                    self._all_refused = bool(self._exchange(note, PATIENCE_S * (10 if all_come else 1)))
                if not self._all_refused:  # nobody can tell which of the others' calls will meet this note
                    self._out_of_step = True
                    self.leave()
            if self._all_refused:
                on_all_ranks()
            error.is_on_all_ranks = bool(self._all_refused)
            raise

    def leave(self) -> None:
        if self._round or self._out_of_step:
            with suppress(RuntimeError):
                farewell = [self._token, f"rank {self._ranks[self._position]} has stopped{self._last_refusal}"]
                self._lobby.set("left", json.dumps(farewell))

    def _farewell(self) -> str | None:
        """Why a rank has left, if one has since this one began."""
        latest = self._lobby.get("left") if self._lobby.check(["left"]) else None
        return None if latest is None or latest == self._old_farewell else json.loads(latest)[1]

    def _connect(self, timeout_s: float) -> bool:
        """Find a prefix for keys that no earlier run of these ranks has used, since a store can outlast a restart.

        Each rank posts a random token. The first rank lists the tokens that it sees, and a rank that finds its own in
        the list knows that the list is new. The first rank's token is then the prefix.
        """
        if self._store is self._lobby:
            self._lobby.set(f"token/{self._position}", self._token)
            self._poll(self._follow_first_rank if self._position else self._lead_other_ranks, timeout_s)
        return self._store is not self._lobby

    def _lead_other_ranks(self) -> bool:
        keys = [f"token/{position}" for position in range(len(self._ranks))]
        if self._lobby.check(keys):
            self._lobby.set("tokens", b" ".join(self._lobby.multi_get(keys)).decode())
        if ready := self._lobby.add(f"{self._token}/joined", 0) == len(keys) - 1:
            self._store = distributed.PrefixStore(self._token, self._lobby)
        return ready

    def _follow_first_rank(self) -> bool:
        tokens = self._lobby.get("tokens").decode().split() if self._lobby.check(["tokens"]) else []
        if ready := self._token in tokens:
            self._store = distributed.PrefixStore(tokens[0], self._lobby)
            self._store.add("joined", 1)
        return ready

    def _synchronize(self, note: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
        if self._out_of_step:
            self._all_refused = False
            raise RuntimeError(
                f"the ranks are out of step, since the others did not come{self._last_refusal} "
                "Restart them. To evaluate on one rank alone, plan the model's `.module`."
            )
        notes = self._exchange(note, self._timeout_s)
        if notes is None:
            self._all_refused = False
            cause = self._farewell() or f"a rank has not come in {self._timeout_s:.0f} s"
            raise RuntimeError(f"every rank must make this call of the planned step, but {cause}")
        if refusals := [(rank, each) for rank, each in notes if "refusal" in each]:
            self._all_refused = True
            rank, worst = max(refusals, key=lambda pair: pair[1]["minimum_bytes"] or 0)
            text, minimum_bytes = f"on rank {rank}: {worst['refusal']}", worst["minimum_bytes"]
            error = CaptureError(text) if minimum_bytes is None else BudgetError(text, minimum_bytes)
            error.is_from_another_rank = True
            raise error
        return notes

    def _exchange(self, note: dict[str, Any], timeout_s: float) -> list[tuple[int, dict[str, Any]]] | None:
        """Each distinct note, with the lowest rank that brought it. The last rank to come collects them."""
        if not self._connect(timeout_s):
            return None
        store, self._round = self._store, self._round + 1
        keys = [f"note/{self._round}/{position}" for position in range(len(self._ranks))]
        count, verdict = f"count/{self._round}", f"notes/{self._round}"
        store.set(keys[self._position], json.dumps(note))
        if store.add(count, 1) < len(keys):
            return self._get(verdict) if self._await(verdict, timeout_s) else None
        distinct: dict[bytes, int] = {}
        for rank, text in zip(self._ranks, store.multi_get(keys), strict=True):
            distinct.setdefault(text, rank)
        notes = [(rank, json.loads(text)) for text, rank in distinct.items()]
        self._set(verdict, notes)
        for key in (*keys, count, f"notes/{self._round - 1}"):
            store.delete_key(key)
        return notes

    def _await(self, key: str, timeout_s: float) -> bool:
        return self._poll(lambda: self._store.check([key]), timeout_s)

    def _poll(self, is_ready: Callable[[], bool], timeout_s: float) -> bool:
        """The store's own wait is deaf to Ctrl-C, and to a rank that has ended."""
        start_s = time.monotonic()
        while not is_ready():
            waited_s = time.monotonic() - start_s
            if waited_s > timeout_s or (waited_s > 1 and self._farewell()):
                return is_ready()
            interrupts.poll()
            time.sleep(min(0.05, waited_s / 20))
        return True

    def _set(self, key: str, content: Any) -> None:
        self._store.set(key, zlib.compress(json.dumps(content).encode()))  # type: ignore[arg-type]

    def _get(self, key: str) -> Any:
        return json.loads(zlib.decompress(self._store.get(key)))
