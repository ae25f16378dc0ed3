"""The highest peaks of a step so far. They give "50%" and "min" a meaning for a call that is not like the first."""

from dataclasses import dataclass

from lowtide.core.budget import Budget


@dataclass
class Peaks:
    budget: Budget
    eager_bytes: int = 0
    promise_bytes: int = 0

    @property
    def budget_bytes(self) -> int | None:
        return self.budget.resolve(self.eager_bytes)

    def limit_bytes(self, eager_bytes: int = 0) -> int:
        """For a plan that gets no search, of a call with this peak. Zero if nothing is known yet."""
        return self.budget.resolve(max(eager_bytes, self.eager_bytes)) or self.promise_bytes

    def note(self, eager_bytes: int = 0, promise_bytes: int = 0) -> None:
        self.eager_bytes, self.promise_bytes = (
            max(self.eager_bytes, eager_bytes),
            max(self.promise_bytes, promise_bytes),
        )
