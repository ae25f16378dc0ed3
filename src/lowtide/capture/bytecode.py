"""Things that a function's bytecode shows, and that watching the objects around it cannot."""

import dis
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType


def advanced_iterator(code: CodeType, iterators: set[str]) -> str | None:
    """The name in a `next(name)` whose result is used. An iterator's position can be neither guarded nor restored."""
    for operands, following in _calls(code, "next"):
        names = [step.argval for step in operands if isinstance(step.argval, str)]
        if names and names[-1] in iterators and following.opname != "POP_TOP":
            return names[-1]
    return None


def computes_names(code: CodeType) -> bool:
    """Whether it may read attributes that it does not spell out."""
    for operands, _ in _calls(code, "getattr"):
        spelled = any(step.opname == "LOAD_CONST" and isinstance(step.argval, str) for step in operands)
        if not spelled or not all(step.opname.startswith("LOAD") for step in operands):
            return True
    return not {"vars", "__dict__", "asdict"}.isdisjoint(code.co_names)


def names_read(code: CodeType) -> set[str]:
    """The names that it uses for anything but `name.append(...)`."""
    pairs = pairwise(dis.get_instructions(code))
    return {step.argval for step, then in pairs if isinstance(step.argval, str) and then.argval != "append"}


def _calls(code: CodeType, function: str) -> Iterator[tuple[list[dis.Instruction], dis.Instruction]]:
    """For each call of this builtin: the instructions up to the first call after it, and the one that follows."""
    if function in code.co_names:
        steps = [step for step in dis.get_instructions(code) if step.opname not in ("PRECALL", "PUSH_NULL")]
        for start in (at for at, step in enumerate(steps) if step.argval == function):
            end = next((at for at in range(start, len(steps) - 1) if steps[at].opname.startswith("CALL")), start)
            yield steps[start + 1 : end], steps[end + 1]
