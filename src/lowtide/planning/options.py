"""What the user asks of a plan, checked once."""

import math
from dataclasses import dataclass

from lowtide.core.budget import Budget, parse_budget
from lowtide.core.errors import InputError


@dataclass(frozen=True)
class Options:
    budget: Budget
    spill: bool = False
    timeout_s: float = 0
    exact: bool = True
    static: bool = False
    trains: bool = False
    """Each optimizer is sure to step, so its state counts even in a call that comes before that."""
    auto: bool = False
    """The budget is what the device has. It is set at the first call, and lowered if the device runs out."""
    may_spill: bool = False
    """`spill` is turned on if nothing else fits."""
    forbids_spills: bool = False
    """Even for a model that is offloaded."""
    fuses: bool = True
    """It counts only without `exact`."""
    is_modest: bool = False
    """Nobody has asked for the best plan, so a search runs only if it pays, or nothing else fits."""


def parse_options(budget: object, spill: bool | None, timeout: float, exact: bool, static: bool) -> Options:
    for name, flag in (("spill", False if spill is None else spill), ("exact", exact), ("static", static)):
        if not isinstance(flag, bool):
            raise InputError(f"{name} is {flag!r}; it must be True or False")
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 <= timeout < math.inf:
        raise InputError(f"timeout is {timeout!r}; it must be a number of seconds")
    auto = isinstance(budget, str) and budget.strip().lower() == "auto"
    chosen = Budget() if auto else parse_budget(budget, "'auto', ")
    automatic = {"auto": auto, "may_spill": auto and spill is None, "is_modest": auto}
    return Options(chosen, bool(spill), timeout, exact, static, forbids_spills=spill is False, **automatic)
