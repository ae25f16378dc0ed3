"""Under `static=True`, replays a program's kernels as CUDA graphs.

The arena gives each tensor the same address at every call, which is what a graph needs. Updates stay outside the
graphs, in the optimizer's own code, so they keep eager's bits and read its options afresh. A random kernel begins a
new graph, since the generator is set before each. A step that cannot be captured runs as it would without graphs.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from lowtide import private
from lowtide.capture.segment import Segment
from lowtide.capture.undo import Applied
from lowtide.device.cuda_graph import Capture, noting_waits
from lowtide.ir.calls import KernelCall, UpdateCall, views
from lowtide.ir.scratch import default_generator
from lowtide.ir.tensors import layout_of, tensor_in
from lowtide.runtime.launches import Launches
from lowtide.runtime.program import Program
from lowtide.runtime.run import Run
from lowtide.runtime.table import END

_LOG = logging.getLogger("lowtide")
_MAX_CAPTURES = 4
_EXTRA_SHARE = 0.02
"""Of the promise, for copies of inputs and results, where the budget leaves no more."""
_NOT_CAPTURED = "linalg", "fft", "rnn", "lstm", "ctc", "embedding_bag", "cholesky"
Outputs = dict[int, torch.Tensor]


def can_be_graphed(program: Program) -> bool:
    if program.arena is None or program.arena.has_pages or program.collectives:
        return False
    for form in program.forms:
        call = form.call
        if isinstance(call, KernelCall | UpdateCall) and call.switches:
            return False
        if isinstance(call, KernelCall):
            on_host = any(view.layout.device == "cpu" for view in views(call)) and "attention" not in form.target
            unknown = not form.target.startswith(("aten.", "lowtide.")) or any(
                word in form.target for word in _NOT_CAPTURED
            )
            if on_host or (unknown and "vector_norm" not in form.target):
                return False
    return True


@dataclass(frozen=True)
class _Piece:
    graph: torch.cuda.CUDAGraph
    draw: int | None
    """The position of the random kernel that it begins with."""
    update: tuple[Any, ...] | None
    """The arguments of the `Run.update` that follows it."""


@dataclass(frozen=True)
class _Tape:
    pieces: Sequence[_Piece]
    outputs: Outputs
    copies: Outputs
    """The graphs read these in place of the inputs that move."""
    arena_address: int


class Graphed:
    """The graphs of one static call. The first call is only watched, and the second is captured."""

    def __init__(self, program: Program, budget_bytes: int | None, written: set[int]) -> None:
        """`written` are the storages that the step changes in place."""
        self._program, self._written = program, written
        self._room_bytes = max(_EXTRA_SHARE * program.promise_bytes, (budget_bytes or 0) - program.promise_bytes)
        self._captures_left = _MAX_CAPTURES if can_be_graphed(program) else 0
        self._places: dict[int, tuple[int, ...]] | None = None
        self._moving: set[int] = set()
        self._tape: _Tape | None = None

    def __call__(
        self, segment: Segment, applied: Applied, launches: Launches, plainly: Callable[[], Outputs]
    ) -> Outputs:
        """`plainly` runs the program with no graph."""
        if not (self._captures_left or self._tape):
            return plainly()
        given = {number: tensor for number, tensor in segment.outside.items() if number in self._program.table.taken}
        before, self._places = self._places, {number: _place(tensor) for number, tensor in given.items()}
        if before is None:
            with noting_waits() as waits:
                outputs = plainly()
            self._captures_left *= not waits
            return outputs
        if before != self._places:
            moved = {number for number, place in self._places.items() if place != before[number]}
            copied = {n for n in moved - self._written if self._places[n][1:] == before[n][1:]}
            if not moved <= copied & self._moving:
                self._tape, self._moving = None, self._moving | copied
        with closing(Run(self._program, segment, applied, launches)) as run:
            if self._tape and self._tape.arena_address != run.arena_address:
                self._tape = None
            if self._tape is None and self._captures_left:
                self._captures_left -= 1
                self._tape = self._captured(segment, launches, given)
            if self._tape:
                return self._replay(self._tape, run, segment, given)
        return plainly()

    def _captured(self, segment: Segment, launches: Launches, given: Outputs) -> _Tape | None:
        extra_bytes = sum(private.storage_of(given[number]).nbytes() for number in self._moving)
        if extra_bytes + self._program.output_bytes > self._room_bytes:
            self._captures_left = 0
            return None
        copies = {number: _copy(given[number]) for number in self._moving}
        run = _Capturing(self._program, segment, launches, copies)
        try:
            run.capture()
        except RuntimeError as error:
            _LOG.info("The step could not be captured as a CUDA graph, and runs without one: %.300s", error)
            self._captures_left = 0
            return None
        _LOG.info("Captured the step as %d CUDA graphs", len(run.pieces))
        return _Tape(run.pieces, run.outputs, copies, run.arena_address)

    def _replay(self, tape: _Tape, run: Run, segment: Segment, given: Outputs) -> Outputs:
        generator = default_generator(self._program.device.place)
        last_state = generator.get_state()
        with torch.inference_mode(False), private.bare_dispatch(), torch.no_grad():
            for number, copy in tape.copies.items():
                private.storage_of(copy).copy_(private.storage_of(given[number]), non_blocking=True)
            run.commit()
            try:
                for piece in tape.pieces:
                    if piece.draw is not None:
                        generator.set_state(segment.payloads[piece.draw].state)
                    piece.graph.replay()
                    if piece.update:
                        run.update(*piece.update)
            finally:
                generator.set_state(last_state)
            return {number: tensor if tensor is None else _copy(tensor) for number, tensor in tape.outputs.items()}


class _NothingKept(Applied):
    def keep(self, *tensors: torch.Tensor) -> None:
        """A graph cannot stop halfway, so there is nothing to take back."""


class _Capturing(Run):
    def __init__(self, program: Program, segment: Segment, launches: Launches, copies: Outputs) -> None:
        super().__init__(program, segment, _NothingKept(), launches, given=copies)
        self._capture, self.pieces = Capture(program.device.place), list[_Piece]()
        self._draw: int | None = None

    def capture(self) -> None:
        with torch.inference_mode(False), self._capture.active():
            self.advance(END)
            self.pieces.append(_Piece(self._capture.end(), self._draw, None))

    def _on_own_stream(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def close(self) -> None:
        """The arena is the replay's."""
        self.free()

    def _cut(self, draw: int | None, update: tuple[Any, ...] | None) -> None:
        self.pieces.append(_Piece(self._capture.end(), self._draw, update))
        self._draw = draw
        self._capture.begin()

    def update(self, *arguments: Any) -> None:
        self._cut(None, private.tree_map_only(torch.Tensor, _unowned, arguments))

    def generator(self, position: int) -> torch.Generator:
        self._cut(position, None)
        return default_generator(self.program.device.place)

    def as_default_generator(self, position: int) -> AbstractContextManager[None]:
        self._cut(position, None)
        return nullcontext()


def _place(tensor: torch.Tensor) -> tuple[int, ...]:
    storage = private.storage_of(tensor)
    return storage.data_ptr(), storage.nbytes(), int(tensor.storage_offset())


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """With all of its storage."""
    return tensor_in(private.storage_of(tensor).clone(), layout_of(tensor))


def _unowned(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes, which the plan may give to others between two uses."""
    storage = private.storage_of(tensor)
    return tensor_in(private.storage_at(storage.data_ptr(), tensor.device, storage.nbytes()), layout_of(tensor))
