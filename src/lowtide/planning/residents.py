"""Ties a graph's storages to the tensors of a real call that can live at home, and sends there what a plan says."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from lowtide.capture import residence
from lowtide.capture.builder import Links, StateSlot
from lowtide.capture.residence import Resident
from lowtide.capture.segment import Segment
from lowtide.core.budget import rounded_down
from lowtide.core.graph import LEAST_HOME_BYTES, Graph, Role
from lowtide.core.plan import Plan
from lowtide.core.simulate import spill_store_bytes
from lowtide.device import homes
from lowtide.device.find import require_device
from lowtide.solve.homes import HomeChoices, choices_in
from lowtide.solve.homes.choices import dropped


def residents_of(segment: Segment, graph: Graph, links: Links) -> dict[int, Resident]:
    """By storage."""
    tracker, storages = segment.tracker, {number: at for at, number in links.numbers.items()}
    slots = {at: slot for at, slot in links.owners.items() if isinstance(slot, StateSlot)}
    unnumbered = {(id(slot.parameter), slot.key): at for at, slot in slots.items() if at not in links.numbers}
    found = {at: Resident(slots[at].parameter, Role.OPTIMIZER_STATE, *slots[at][::2]) for at in unnumbered.values()}
    for resident, tensor in (*_at_the_start(segment), *residence.residents(segment.declared)):
        at = storages.get(tracker.find(tensor), unnumbered.get((id(resident.owner), resident.key)))
        if at is None or str(tensor.device) != graph.device:
            continue
        if residence.is_at_home(tracker, tensor) or residence.can_go_home(tracker, tensor):
            found.setdefault(at, resident)
        else:
            found.pop(at, None)
    for at in dropped(graph):  # its bytes may be gone already
        if (watched := segment.watched()[links.numbers[at]]).owner is not None:
            found.setdefault(at, Resident(segment.declared.tensors[watched.owner], watched.role))
    return found


def _at_the_start(segment: Segment) -> Iterator[tuple[Resident, torch.Tensor]]:
    """The step may have dropped or replaced these since."""
    for number, (size_bytes, role, _, owner) in segment.watched().items():
        for whole in () if owner is None else segment.tracker.whole(number):
            if whole.nbytes == size_bytes >= LEAST_HOME_BYTES:
                yield Resident(segment.declared.tensors[owner or 0], role), whole


def choices_for(graph: Graph, residents: Mapping[int, Resident]) -> HomeChoices:
    taken = [at for at, each in residents.items() if each.lives_at_home]
    return choices_in(graph, {at: each.role for at, each in residents.items()}, taken)


def with_room(graph: Graph, choices: HomeChoices) -> HomeChoices:
    """Rounded, so that a restart finds its stored plans."""
    free_bytes = require_device(graph.device).room_for_homes()[0] + homes.held_bytes()
    return replace(choices, room_bytes=rounded_down(max(1, free_bytes)))


def move_home(segment: Segment, graph: Graph, plan: Plan, residents: Mapping[int, Resident]) -> None:
    """Nothing moves unless there is room for all that will."""
    if not graph.homes.storages:
        return
    tracker, declared, chosen = segment.tracker, segment.declared, [residents[at] for at in graph.homes.storages]
    there = (tensor for _, tensor in residence.residents(declared) if residence.is_at_home(tracker, tensor))
    size_bytes = graph.home_bytes - sum(each.nbytes for each in there) + spill_store_bytes(graph, plan.instructions)
    homes.require_room(require_device(graph.device), size_bytes, "the state that does not fit in the budget")
    for resident in chosen:
        resident.note_at_home()
    residence.settle(tracker, declared)
    for resident, tensor in _at_the_start(segment):
        if resident.lives_at_home:
            residence.send_home(tracker, tensor)
