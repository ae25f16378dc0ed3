"""The errors that lowtide raises on purpose. Each message names the cause and the way out."""

import difflib
from collections.abc import Iterable


class LowtideError(Exception):
    """Anything that the command line reports as one message, with no traceback."""

    exit_code = 2
    is_on_all_ranks = True
    """False if some ranks of the step have not heard of it."""
    is_from_another_rank = False
    """That rank is raising it, so this one must too."""
    may_have_updated = False
    """A part of the call that it has ended was not taken back, and may have changed weights."""

    def add(self, sentence: str) -> None:
        if sentence not in str(self):  # another rank may have said it
            self.args = (f"{str(self).rstrip('.')}. {sentence}", *self.args[1:])


class InputError(LowtideError, ValueError):
    """A file, setting or argument that cannot be used."""


class CaptureError(LowtideError):
    """The step does something that a plan cannot replay. No state has changed."""


class PlanError(LowtideError):
    """The checker rejected a plan."""

    exit_code = 1


class BudgetError(LowtideError):
    """No plan was found within the budget. `minimum_bytes` is the lowest peak found."""

    exit_code = 1

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message, minimum_bytes)
        self.minimum_bytes = minimum_bytes

    def __str__(self) -> str:
        return str(self.args[0])


def for_another_graph(plan: object) -> PlanError:
    return PlanError(
        f"{plan} was made for another graph. A stored plan needs the graph that was stored with it, by --save-graph: "
        "another release or machine may record the same model differently. Give that graph, or plan this one again"
    )


def unknown(what: str, given: object, choices: Iterable[str]) -> InputError:
    """The error for a mistyped name: the name, its nearest match and every valid choice."""
    valid = sorted(choices)
    near = difflib.get_close_matches(str(given), valid, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return InputError(f"unknown {what} {given!r}.{hint} Valid choices: {', '.join(valid)}")
