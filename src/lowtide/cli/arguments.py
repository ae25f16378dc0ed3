"""Argument types that several commands share."""

import argparse
import json
import math
from typing import Any


def add_inexact_flag(parser: Any) -> None:
    parser.add_argument(
        "--inexact", action="store_true", help="also allow fused kernels and tiles that round differently"
    )


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, such as 30 or 0.5")
    return value


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def assignment(text: str) -> tuple[str, Any]:
    """A value is read as JSON, or as Python's True, False or None; anything else is text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE, such as num_hidden_layers=4")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key, value
