"""One execution of a plan: what the generated code calls for its rarer work, and the way back from a fault."""

import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lowtide.capture import private
from lowtide.capture.calls import Layout
from lowtide.capture.collectives import Collective
from lowtide.capture.optimizers import StateSlot, Update
from lowtide.device.arena import Arena
from lowtide.device.interface import Device
from lowtide.runtime import updates
from lowtide.runtime.codegen import Code
from lowtide.runtime.state import StateMover


class Run:
    def __init__(
        self,
        planned: Mapping[int, Update],
        generators: Sequence[torch.Generator],
        homes: Mapping[int, torch.Tensor | StateSlot],
        gradient_owners: Mapping[int, Sequence[torch.Tensor]],
        buffers: Sequence[tuple[torch.Tensor, int]],
        device: Device,
        arena: Arena | None,
    ) -> None:
        """`buffers` are small tensors that the step writes, with their sizes, to put back after an early fault."""
        self.store = device.spill_store()
        self.state = StateMover(homes, self.store, arena)
        self.generator_states = [generator.get_state() for generator in generators]
        self._planned, self._generators, self._gradient_owners, self._arena = (
            planned,
            generators,
            gradient_owners,
            arena,
        )
        self._put_buffers_back = device.keep(buffers)
        self._in_flight: dict[int, tuple[Any, torch.Tensor]] = {}
        self._begun = self._applied = 0
        self._first_updates: set[int] = set()

    def execute(self, code: Code, initial: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        if self._arena:
            self._arena.reserve(code.arena_bytes)
            self._arena.release(code.carried_bytes)  # another plan may have left more
        try:
            with torch.no_grad(), private.without_autocast():
                self._with_autograd = private.present_dispatch()
                with private.below_autograd():
                    return code.function(self, initial)
        except BaseException as error:
            self._recover(error)
            error.add_note(self._progress())
            raise
        finally:
            self.store.close()
            updates.restore_state_order(self._planned[index] for index in sorted(self._first_updates))

    def update(self, index: int, gradients: Sequence[torch.Tensor | None], script: Any, room: tuple[int, int]) -> None:
        update = self._planned[index]
        settled = updates.is_settled(update)
        if not settled:
            self._first_updates.add(index)
        if self._arena and settled:
            self._arena.arm(script)
        elif self._arena:
            self._arena.release(*room)  # its temporaries come from the system instead
        self._begun += 1
        with self._with_autograd():
            updates.apply(update, gradients)
        self._applied += 1
        if self._arena:
            self._arena.arm(None)

    def fetch(self, value: int, layout: Layout) -> torch.Tensor:
        storage = torch.empty(self.store.size_bytes(value), dtype=torch.uint8, device=layout.device).untyped_storage()
        self.store.read(value, storage)
        return layout.view(storage)

    def start(self, index: int, collective: Collective, tensor: torch.Tensor) -> None:
        alias = tensor.detach()
        self._in_flight[index] = collective.start(alias), alias

    def wait(self, index: int) -> None:
        work, alias = self._in_flight.pop(index)
        if work is not None:
            work.wait()
        # The backend's thread lets go of it a moment later, when the plan may already need those bytes.
        alias.set_()  # type: ignore[call-overload]

    def drop_gradient(self, storage: int) -> None:
        for leaf in self._gradient_owners[storage]:
            leaf.grad = None

    def _recover(self, error: BaseException) -> None:
        if self._arena:
            self._arena.arm(None)
        traceback.clear_frames(error.__traceback__)  # they hold the step's temporaries
        self._in_flight.clear()
        self.state.bring_home()
        for generator, state in zip(self._generators, self.generator_states, strict=True):
            generator.set_state(state)
        if not self._begun:
            self._put_buffers_back()

    def _progress(self) -> str:
        whole = "lowtide: the step was interrupted. All state is whole and back in memory"
        if not self._begun:
            return f"{whole}. No optimizer update had been applied, so the weights are as before the step."
        begun = ", and one more had begun" * (self._begun > self._applied)
        return (
            f"{whole}. {self._applied} of {len(self._planned)} optimizer updates had been applied{begun}, "
            "so some weights may be a step ahead of the others."
        )
