"""Frozen dataclasses to and from plain JSON, with every type checked on the way in."""

import types
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from functools import cache, partial
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from lowtide.core.errors import InputError

T = TypeVar("T")
Decoder = Callable[[Any], Any]


class _Mismatch(Exception):
    """What is wrong, and the keys that lead to it, innermost first."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.keys: list[str] = []


def to_json(record: Any) -> Any:
    """Fields at their default are left out, so a default is part of the file format."""
    if isinstance(record, tuple):
        return [to_json(item) for item in record]
    if not is_dataclass(record):
        return record
    found = ((field, getattr(record, field.name)) for field in fields(record))
    return {field.name: to_json(value) for field, value in found if value != field.default}


def from_json(kind: type[T], data: Any, where: str = "") -> T:
    try:
        return _decoder(kind)(data)  # type: ignore[arg-type]
    except _Mismatch as mismatch:
        place = (where + "".join(reversed(mismatch.keys))).lstrip(".")
        raise InputError(f"{place or 'the content'} {mismatch.what}") from None


@cache
def _decoder(kind: Any) -> Decoder:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda data: data
    if origin is tuple:
        return partial(_tuple, [_decoder(part) for part in arguments if part is not ...], ... in arguments)
    if origin is types.UnionType:
        return partial(_either, [_decoder(part) for part in arguments])
    if is_dataclass(kind):
        return partial(_record, kind, {name: _decoder(hint) for name, hint in get_type_hints(kind).items()})
    return partial(_member if issubclass(kind, Enum) else _plain, kind)


def _inside(key: str | int, decode: Decoder, data: Any) -> Any:
    try:
        return decode(data)
    except _Mismatch as mismatch:
        mismatch.keys.append(f"[{key}]" if isinstance(key, int) else f".{key}")
        raise


def _plain(kind: type, data: Any) -> Any:
    if type(data) is kind or (kind is float and type(data) is int):
        return data
    raise _Mismatch(f"is {data!r:.40}, not of type {kind.__name__}")


def _member(kind: type[Enum], data: Any) -> Enum:
    try:
        return kind(data)
    except ValueError:
        raise _Mismatch(f"is {data!r:.40}, not one of {', '.join(member.value for member in kind)}") from None


def _either(choices: list[Decoder], data: Any) -> Any:
    for decode in choices[:0:-1]:
        try:
            return decode(data)
        except _Mismatch:
            continue
    return choices[0](data)


def _tuple(parts: list[Decoder], any_length: bool, data: Any) -> tuple:
    _plain(list, data)
    if not any_length and len(data) != len(parts):
        raise _Mismatch(f"has {len(data)} items, not {len(parts)}")
    return tuple(_inside(index, parts[0 if any_length else index], item) for index, item in enumerate(data))


def _record(kind: Any, parts: dict[str, Decoder], data: Any) -> Any:
    _plain(dict, data)
    if extra := data.keys() - parts.keys():
        raise _Mismatch(f"has the unknown key {min(extra)!r}")
    for field in fields(kind):
        if field.default is MISSING and field.name not in data:
            raise _Mismatch(f"lacks the key {field.name!r}")
    return kind(**{name: _inside(name, parts[name], item) for name, item in data.items()})
