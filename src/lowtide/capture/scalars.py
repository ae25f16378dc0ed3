"""Numbers that a step reads out of tensors. They do not exist until the plan runs, so they can only be returned."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from lowtide.core.errors import CaptureError

WAY_OUT = (
    "Keep the computation in tensors (torch.where, masks, clamp), or return the value (a tensor, or its .item()) "
    "and use it outside the step"
)


class Deferred:
    """`function(*operands)`, worked out after the plan has run. An operand may be a tensor or another of these."""

    __slots__ = ("function", "kind", "operands", "refuse")

    def __init__(
        self,
        function: Callable[..., Any],
        operands: tuple[Any, ...],
        refuse: Callable[[str], object] | None = None,
        kind: type | None = None,
    ) -> None:
        self.function, self.operands, self.refuse, self.kind = function, operands, refuse, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(loss.item(), float)` holds, as it does in eager."""
        return self.kind or Deferred

    def _needed_now(self, *_: object, **__: object) -> NoReturn:
        cause = f"a number that was read from a tensor is used in Python, where a plan cannot follow it. {WAY_OUT}"
        if self.refuse:
            self.refuse(cause)
        raise CaptureError(cause)

    __bool__ = __float__ = __int__ = __index__ = __format__ = __str__ = __iter__ = __len__ = _needed_now
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __hash__ = __array__ = __getitem__ = _needed_now

    @classmethod
    def __torch_function__(cls, _: object, __: object, args: tuple[Any, ...], kwargs: Any = None) -> NoReturn:
        next(item for item in (*args, *(kwargs or {}).values()) if isinstance(item, cls))._needed_now()


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Deferred]:
    def method(self: Deferred, *others: Any) -> Deferred:
        if any(isinstance(other, torch.Tensor) for other in others):
            self._needed_now()
        operands = (*others, self) if reflected else (self, *others)
        if any(isinstance(each, Deferred) and each.kind is None for each in operands):
            return Deferred(function, operands, self.refuse)
        sample = function(*(each.kind(1) if type(each) is Deferred else each for each in operands))  # type: ignore[misc]
        return Deferred(function, operands, self.refuse, type(sample))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Deferred, f"__{_name}__", _arithmetic(getattr(operator, _name)))
    setattr(Deferred, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name, _function in (("neg", operator.neg), ("abs", abs), ("round", round)):
    setattr(Deferred, f"__{_name}__", _arithmetic(_function))
