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


def parse_options(budget: object, spill: bool, timeout: float, exact: bool, static: bool) -> Options:
    for name, flag in (("spill", spill), ("exact", exact), ("static", static)):
        if not isinstance(flag, bool):
            raise InputError(f"{name} is {flag!r}; it must be True or False")
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 <= timeout < math.inf:
        raise InputError(f"timeout is {timeout!r}; it must be a number of seconds")
    return Options(parse_budget(budget), spill, timeout, exact, static)
