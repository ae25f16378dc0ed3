"""Moves a random generator past a kernel that has not run yet.

The step's Python, and every other thread, then sees the generator as eager would have left it. The kernel runs later,
and as often as the plan likes, on a private generator in the state that was saved here.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from lowtide import private
from lowtide.capture.tracker import TWISTER_WORDS, Tracker
from lowtide.ir import kernels, scratch
from lowtide.ir.calls import KernelCall, views

_FIXED_DRAWS = re.compile(
    r"bernoulli|uniform|normal|exponential|random|rand(n|int)?(_like)?|native_dropout|.*attention.*"
)
"""How much these draw depends on no tensor's values."""
_FEW_ELEMENTS = 64
_LEFT, _NEXT, _WORDS = 2, 2, slice(3, 3 + TWISTER_WORDS)
"""Places in the state of the CPU's generator: the first as 32-bit numbers, and the others as 64-bit ones."""


@dataclass(frozen=True)
class Draw:
    generator: torch.Generator
    state: torch.Tensor
    """Before the kernel."""


def draws_fixed_amount(operator: private.OpOverload) -> bool:
    is_known = operator.namespace == "aten" and _FIXED_DRAWS.fullmatch(operator.overloadpacket.__name__.strip("_"))
    return bool(is_known) or kernels.has_dropout(operator)


@contextmanager
def noting_draws(device: torch.device) -> Iterator[list[Draw]]:
    """Afterwards the list has each default generator that was drawn from, as it was before."""
    watched = {scratch.default_generator(each) for each in (torch.device("cpu"), device)}
    before, drawn = [Draw(generator, generator.get_state()) for generator in watched], list[Draw]()
    try:
        yield drawn
    finally:
        drawn += [draw for draw in before if not torch.equal(draw.state, draw.generator.get_state())]


def skipper(target: str, call: KernelCall, tracker: Tracker, make_room: Callable[[], None]) -> Callable[..., None]:
    """A function that advances a generator as this kernel would."""
    device = scratch.device_of(call)

    def rehearse(generator: torch.Generator) -> None:
        scratch.runner(target, call, *scratch.scratch_arguments(target, call, {}, generator=generator), generator)()

    make_room()
    elements = max(torch.Size(view.layout.shape).numel() for view in views(call))
    length = _words_drawn(rehearse, elements, tracker) if device.type == "cpu" else _offset(rehearse, device)
    if length is None:
        return rehearse
    if device.type == "cpu":
        return lambda generator: generator.set_state(_skipped(generator.get_state(), length, tracker))
    return lambda generator: generator.set_offset(generator.get_offset() + length)


def _offset(rehearse: Callable[[torch.Generator], None], device: torch.device) -> int:
    """A GPU's generator is a counter."""
    rehearse(generator := torch.Generator(device))
    return generator.get_offset()


def _words_drawn(rehearse: Callable[[torch.Generator], None], elements: int, tracker: Tracker) -> int | None:
    """None unless the kernel just takes that many words. It may also use a normal number that an earlier one left."""
    counts = {0, 1, 2, elements, 2 * elements, elements + 16, 2 * (elements + 16)}
    generator = torch.Generator().manual_seed(0)
    torch.randn(1, dtype=torch.float64, device="cpu", generator=generator)  # they come in pairs, so one is left
    for _ in range(1 + (elements < _FEW_ELEMENTS)):
        before = generator.get_state()
        rehearse(generator)
        counts = {
            count for count in counts if torch.equal(_skipped(before.clone(), count, tracker), generator.get_state())
        }
    return min(counts) if len(counts) == 1 else None


def _skipped(state: torch.Tensor, count: int, tracker: Tracker) -> torch.Tensor:
    """The state of a Mersenne Twister after this many more words. It is changed in place."""
    narrow, wide = state.view(torch.int32), state.view(torch.int64)
    ready = int(narrow[_LEFT]) - 1
    if count <= ready:
        narrow[_LEFT], wide[_NEXT] = ready + 1 - count, int(wide[_NEXT]) + count
        return state
    rounds, used = divmod(count - ready - 1, TWISTER_WORDS)
    tracker.twist(wide[_WORDS], rounds + 1)
    narrow[_LEFT], wide[_NEXT] = TWISTER_WORDS - used, used + 1
    return state
