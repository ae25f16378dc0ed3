"""Budgets and byte counts as people write and read them."""

import re
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real

from lowtide.core.errors import InputError

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgtp")
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_AMOUNT = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z%]*)")
_FORMS = "a number of bytes such as 6000000000, 6e9, '6GiB' or '6 GB'"


@dataclass(frozen=True)
class Budget:
    """At most one field is set. With none, the plan costs no extra work."""

    size_bytes: int | None = None
    share: Fraction | None = None
    lowest: bool = False

    def resolve(self, eager_peak_bytes: int) -> int | None:
        """The limit in bytes, if there is one."""
        return self.size_bytes if self.share is None else int(self.share * eager_peak_bytes)


def rounded_down(size_bytes: int) -> int:
    """To five binary digits, so by 6% at most. Memory that differs a little between two runs gives the same budget."""
    return size_bytes >> (shift := max(0, size_bytes.bit_length() - 5)) << shift


def parse_budget(given: object, others: str = "") -> Budget:
    if given is None:
        return Budget()
    if isinstance(given, str) and given.strip().lower() == "min":
        return Budget(lowest=True)
    amount, unit = _amount(given)
    if unit == "%" and amount > 0:
        return Budget(share=amount / 100)
    return Budget(
        size_bytes=parse_bytes(given, "budget", f"{_FORMS}, a share of eager's peak such as '50%', {others}or 'min'")
    )


def parse_bytes(given: object, what: str, forms: str = _FORMS) -> int:
    amount, unit = _amount(given)
    if unit not in _UNITS or amount * _UNITS[unit] < 1:
        raise InputError(f"{what} {given!r} is not understood; give {forms}")
    return int(amount * _UNITS[unit])


def _amount(given: object) -> tuple[Fraction, str]:
    """The number and its unit; zero if it is neither."""
    text = str(given).strip().lower().replace("_", "") if isinstance(given, str | Real) else ""
    match = _AMOUNT.fullmatch(text)
    return (Fraction(match[1]), match[2]) if match else (Fraction(0), "")


def format_bytes(size_bytes: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size_bytes >= 1024**power:
            return f"{size_bytes / 1024**power:.{2 if power > 2 else 1}f} {unit}"
    return f"{size_bytes:.0f} B"
