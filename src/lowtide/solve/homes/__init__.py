"""Plans for a step whose state is at home between steps. `plan_with_homes` is the way in; the rest are its parts."""

from lowtide.solve.homes.choices import HomeChoices, choices_in, homed
from lowtide.solve.homes.search import plan_with_homes

__all__ = ["HomeChoices", "choices_in", "homed", "plan_with_homes"]
