"""What a search may spend. Work is counted, never timed, so equal inputs give equal results on any machine.

A unit of work is about a nanosecond of an idle server's core. Each pass charges its work to one account, and has a mark
on it at which to stop, so nested passes cannot add up past the timeout. `benchmarks/work.py` sets the charges beside
real time. The clock is only a safety stop, for a machine that is many times slower.
"""

from dataclasses import dataclass, field, replace

from lowtide.compiled import clock_s
from lowtide.core import interrupts

WORK_PER_S = 10**9
SAFETY_FACTOR, SAFETY_MARGIN_S = 10, 30.0
"""The clock stops a search after this many times its timeout, and this long more."""
_PASS_WORK = 13_000
"""For each instruction, in one pass over a plan in Python, such as to score it."""


@dataclass
class Account:
    stop_s: float
    """On `clock_s`, which stands still while a kernel is compiled or loaded."""
    spent: int = 0
    cuts: int = 0
    """How often a pass had more to do, and no work left."""
    was_stopped: bool = False
    """By the clock, so the result may not come again."""


@dataclass(frozen=True)
class Limits:
    until: int
    """What the account will have spent when these limits expire."""
    account: Account = field(compare=False, repr=False)
    """Shared with all limits that are made from these."""
    solver: str | None = None
    """The Pyomo solver for the ILPs; None leaves them out."""
    order_gap: float = 0.005
    address_gap: float = 0.001
    overhead_gap: float = 0.01
    seed: int = 0
    only_ilps: bool = False
    """The ILPs start from eager's order, and no search helps them."""

    @classmethod
    def after(cls, timeout_s: float, solver: str | None = None) -> "Limits":
        return cls(int(timeout_s * WORK_PER_S), _account(timeout_s), solver)

    @property
    def left(self) -> int:
        return max(0, self.until - self.account.spent)

    @property
    def cuts(self) -> int:
        return self.account.cuts

    @property
    def expired(self) -> bool:
        """Ask only when there is more to do, since a yes counts as a cut."""
        interrupts.poll()
        is_overdue = bool(self.left) and clock_s() >= self.account.stop_s
        self.account.was_stopped |= is_overdue
        if is_late := is_overdue or not self.left:
            self.note_cut()
        return is_late

    def note_cut(self) -> None:
        self.account.cuts += 1

    def spend(self, work: float) -> None:
        self.account.spent += int(work)

    def spend_passes(self, passes: float, instruction_count: int) -> None:
        self.spend(passes * instruction_count * _PASS_WORK)

    def share(self, fraction: float) -> "Limits":
        """These limits, for a pass that may use this much of what is left."""
        return self.allowing(fraction * self.left)

    def allowing(self, work: float) -> "Limits":
        """This much from now on, whatever is left."""
        return replace(self, until=self.account.spent + int(work))

    def at_most(self, timeout_s: float) -> "Limits":
        return self.allowing(min(self.left, timeout_s * WORK_PER_S))

    def anew(self, fraction: float = 1.0) -> "Limits":
        """For another search, with an account of its own, and this much of what is left here."""
        return replace(self, until=int(fraction * self.left), account=_account(fraction * self.left / WORK_PER_S))

    def beside(self) -> "Limits":
        """As much, for one of several threads that work at the same time. `join` them afterwards."""
        return replace(self, account=replace(self.account))

    def join(self, *threads: "Limits") -> None:
        """They cost what the longest has spent."""
        self.account.spent = max(each.account.spent for each in threads)
        self.account.cuts = max(each.account.cuts for each in threads)
        self.account.was_stopped = any(each.account.was_stopped for each in threads)


def _account(timeout_s: float) -> Account:
    return Account(clock_s() + SAFETY_FACTOR * timeout_s + SAFETY_MARGIN_S)
