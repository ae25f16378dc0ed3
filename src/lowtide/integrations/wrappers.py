"""Wraps a method of one object in place."""

from collections.abc import Callable, Sequence
from typing import Any


class Wrapper:
    """Unlike a closure, it can be pickled with its owner."""

    def __init__(self, owner: object, name: str, stand_in: Callable[..., Any], given: Sequence[Any]) -> None:
        own = vars(owner).get(name)
        self._own: Callable[..., Any] | None = own._own if isinstance(own, Wrapper) else own
        self._owner, self.__name__, self._stand_in, self._given = owner, name, stand_in, given

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._own or getattr(type(self._owner), self.__name__).__get__(self._owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._stand_in(*self._given, self.__wrapped__, *args, **kwargs)


def wrap(owner: object, name: str, stand_in: Callable[..., Any], *given: Any) -> None:
    """From now on the method calls `stand_in(*given, the real method, ...)`. It replaces an earlier wrapper."""
    setattr(owner, name, Wrapper(owner, name, stand_in, given))
