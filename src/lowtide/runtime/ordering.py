"""Replays a table's transfers beside its plan: no bytes are used before they arrive, or after they are given away.

It shares no code with the lowering that it checks. Every table that has transfers passes it before it runs.
"""

from collections.abc import Hashable, Sequence

from lowtide.core.errors import PlanError
from lowtide.core.structure import FETCH, NONE, RUN, SPILL, Schedule, Structure
from lowtide.runtime.table import FREES, Chore, MoveHome, MoveState, Settle, Special, Table, Transfer


def check_transfers(structure: Structure, schedule: Schedule, table: Table) -> None:
    replay = _Replay(structure)
    for replay.now, (action, index) in enumerate(
        zip(schedule.actions.tolist(), schedule.indices.tolist(), strict=True)
    ):
        special = table.specials.get(replay.now, Special())
        replay.do(special.before)
        if action == RUN:
            replay.run(index)
        elif replay.running.get(replay.key_of(index)) != action:
            raise replay.fault(f"the transfer of value {index} does not start")
        replay.do(special.after)
        replay.free(table.frees[table.rows[replay.now, FREES] : table.rows[replay.now + 1, FREES]].tolist())
    if replay.running:
        raise replay.fault("a transfer is still running when the plan ends")


class _Replay:
    """A transfer of state is known by its storage, and any other by its value."""

    def __init__(self, structure: Structure) -> None:
        self.graph, self.now = structure, 0
        self.storages = structure.storages.tolist()
        self.state = set(structure.storages[structure.producers == NONE].tolist())
        self.running: dict[Hashable, int] = {}
        self.variables: dict[Hashable, int] = {}

    def fault(self, what: str) -> PlanError:
        return PlanError(f"instruction {self.now}: {what}")

    def key_of(self, value: int) -> Hashable:
        return ("storage", self.storages[value]) if self.storages[value] in self.state else value

    def do(self, chores: Sequence[Chore]) -> None:
        for chore in chores:
            match chore:
                case Transfer(is_spill, value, variable):
                    self.start(value, SPILL if is_spill else FETCH)
                    self.variables[value] = variable
                case Settle(value):
                    self.running.pop(value, None)
                case MoveState(verb, (storage, *_)) | MoveHome(verb, (storage, *_)):
                    self.move(verb, ("storage", storage))

    def move(self, verb: str, key: Hashable) -> None:
        if verb in ("spill", "fetch"):
            self.start(key, SPILL if verb == "spill" else FETCH)
        elif verb in ("settle", "arrive"):
            self.running.pop(key, None)
        elif verb in ("evict", "leave") and key in self.running:
            raise self.fault(f"{key} is given away under its transfer")

    def start(self, key: Hashable, action: int) -> None:
        if self.running.get(key, SPILL) == FETCH or (action == FETCH and key in self.running):
            raise self.fault(f"a transfer of {key} starts under another")
        self.running[key] = action

    def run(self, index: int) -> None:
        graph = self.graph
        for value in graph.reads[graph.read_starts[index] : graph.read_starts[index + 1]].tolist():
            if self.running.get(self.key_of(value)) == FETCH:
                raise self.fault(f"value {value} is read before it has arrived")
        for value in graph.sources[graph.results[graph.result_starts[index] : graph.result_starts[index + 1]]].tolist():
            if value != NONE and self.key_of(value) in self.running:
                raise self.fault(f"value {value} is written under its transfer")

    def free(self, variables: list[int]) -> None:
        if (key := next((key for key in self.running if self.variables.get(key) in variables), None)) is not None:
            raise self.fault(f"value {key} is freed under its transfer")
