"""How to run each kind of operator: the content of `Operator.call`.

A tensor is a view of a value: its layout within that value's storage. A stored graph can therefore be profiled
with no model at hand. Calls are frozen and hashable, and every list in one is a tuple.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache, lru_cache
from operator import attrgetter, mul
from typing import Any, NamedTuple, TypeVar, cast

from lowtide.core.graph import Call

UPDATE, READ, RELEASE = "optimizer.step", "python.read", "python.release"
"""The targets of operators that are not kernels. Those of collectives begin with `core.graph.COLLECTIVE`."""
FUSED = "lowtide.fused.default"
"""The target of a fused run, whose kernel is in `lowtide.fusion.kernel`."""
TRITON = "lowtide.triton.default"
"""The target of a Triton kernel's launch; see `lowtide.capture.triton`."""
AnyCall = TypeVar("AnyCall", bound=Call)
Named = tuple[tuple[str, Any], ...]


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    """In elements. In a storage from outside the step it counts from the first tensor used, so it may be negative."""
    dtype: str
    device: str
    conj: bool = False
    neg: bool = False

    @property
    def item_bytes(self) -> int:
        return _item_bytes(self.dtype)

    @property
    def start_bytes(self) -> int:
        return self.offset * self.item_bytes

    @property
    def span_bytes(self) -> int:
        """From its first element to the end of its last."""
        if 0 in self.shape:
            return 0
        return (1 + sum(map(mul, self.shape, self.stride)) - sum(self.stride)) * _item_bytes(self.dtype)

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype

    @property
    def is_contiguous(self) -> bool:
        """Whether it has the very strides of a new tensor, even where a size is one."""
        expected = 1
        for size, step in zip(self.shape[::-1], self.stride[::-1], strict=True):
            if step != expected:
                return False
            expected *= max(1, size)
        return True

    def dense_as(self, shape: tuple[int, ...]) -> "Layout":
        """That of a new tensor of this shape, whose dimensions lie in the same order."""
        stride, step = [0] * len(shape), 1
        for dim in sorted(range(len(shape)), key=lambda at: (self.stride[at], self.shape[at] > 1, -at)):
            stride[dim], step = step, step * max(1, shape[dim])
        return self._replace(shape=shape, stride=tuple(stride), offset=0)

    def addressing(self) -> "Layout":
        """Without the strides that address nothing. Equal layouts then have their elements in one order."""
        kept = () if 0 in self.shape else tuple(s for n, s in zip(self.shape, self.stride, strict=True) if n > 1)
        return self._replace(stride=kept)


@dataclass(frozen=True, slots=True)
class Derived:
    """A slot for what a rewrite works out from one of the issued kernel's layouts, such as a tile of it."""

    source: "Slot"
    rule: Callable[[Layout], Any]

    def of(self, layouts: Sequence[Layout]) -> Any:
        return self.rule(layout_at(self.source, layouts))


@dataclass(frozen=True, slots=True)
class Elsewhere:
    """In a fused run, a slot of one of the kernels that it stands for."""

    operator: str
    slot: "Slot"


Slot = int | Derived | Elsewhere


def own_slot(operator: str | int, slot: Slot) -> tuple[str | int, int | Derived]:
    """For a slot in this operator's call: the operator whose kernel has it, and the slot there."""
    return own_slot(slot.operator, slot.slot) if isinstance(slot, Elsewhere) else (operator, slot)


def layout_at(slot: Slot, layouts: Sequence[Layout]) -> Layout:
    assert not isinstance(slot, Elsewhere)
    return slot.of(layouts) if isinstance(slot, Derived) else layouts[slot]


def shape_of(layout: Layout) -> tuple[int, ...]:
    return layout.shape


def stride_of(layout: Layout) -> tuple[int, ...]:
    return layout.stride


class View(NamedTuple):
    value: int
    layout: Layout
    slot: Slot = -1
    """Where another call finds its own layout, among those of the same kernel. Files leave it out."""


def derived(view: View, rule: Callable[[Layout], Layout]) -> View:
    return View(view.value, rule(view.layout), Derived(view.slot, rule))


@dataclass(frozen=True, slots=True)
class Number:
    """A coefficient, which may be another at each call."""

    value: float | complex
    slot: int | Elsewhere
    """Its place among the coefficients of the kernel that the step issued."""


@dataclass(frozen=True, slots=True)
class Extent:
    """An argument that is a size or a list of sizes, and so may be another for another batch."""

    value: Any
    slot: Slot


RESULT_SHAPE, RESULT_STRIDE, FIRST_OWN_EXTENT = range(3)
"""Slots of extents. The first two are of the first tensor that the issued kernel returns, for rewrites to use."""


@dataclass(frozen=True, slots=True)
class Constant:
    """One of PyTorch's own objects, by name."""

    kind: str
    """`torch` for a dtype, layout or memory format; `device`; or `generator`."""
    name: str | int


@dataclass(frozen=True, slots=True)
class KernelCall(Call):
    args: tuple[Any, ...]
    kwargs: Named = ()
    results: tuple[View | None, ...] = ()
    """For each thing that it returns, lists flattened: the new tensor, or None if it is not one."""
    grad: bool = False
    """It reads the grad mode, and that was on."""
    first_run_only: tuple[int, ...] = ()
    """The positions of running statistics, which a recomputation must not update again."""
    switches: Named = ()
    """The global switches that the step had changed when it issued this kernel."""
    varies: bool = False
    """Its coefficients were seen to differ between calls. Files leave it out."""
    autocast: Named = ()
    """The type for each kind of device on which autocast was on, if the kernel may heed that."""

    @property
    def is_narrow(self) -> bool:
        return any(
            isinstance(item, View) and item.layout.is_floating and item.layout.item_bytes < 4 for item in self.args
        )


class Part(NamedTuple):
    """One piece of a kernel's work."""

    call: KernelCall
    sources: tuple[Layout, ...]
    """For each of its views, where those elements are in the whole kernel's."""


class Trial(NamedTuple):
    """A question: does this kernel give the same bits in these parts?"""

    target: str
    call: KernelCall
    parts: tuple[Part, ...]


class Member(NamedTuple):
    """One parameter of an update."""

    parameter: View
    options: Named
    """Those of its group's options that can choose a code path."""
    gradient: View | None = None
    number: int = 0
    """Its place among the parameters of the same `optimizer.step()`."""


@dataclass(frozen=True, slots=True)
class UpdateCall(Call):
    optimizer: str
    """The name of its class."""
    members: tuple[Member, ...]
    tensors: Named = ()
    """Options that are tensors, such as a learning rate, or GradScaler's scale."""
    separable: bool = True
    """False only in graphs of format version 1, for a third party's optimizer that was called as a whole."""
    switches: Named = ()
    rows: int = 0
    """If not zero, its one parameter is updated this many rows at a time."""


@dataclass(frozen=True, slots=True)
class CollectiveCall(Call):
    tensor: View
    ranks: int


@dataclass(frozen=True, slots=True)
class PythonCall(Call):
    """The step's Python reads these tensors' values (`READ`), or lets go of tensors from outside (`RELEASE`)."""

    operands: tuple[View, ...] = ()


def leaves(item: Any, kind: type) -> Iterator[Any]:
    """Each instance of `kind` in a call, or in a part of one, in order."""
    found: list[Any] = []
    _collect((item,), kind, found)
    return iter(found)


def _collect(items: tuple[Any, ...], kind: type, found: list[Any]) -> None:
    for item in items:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, tuple):
            if item and not isinstance(item, View):
                _collect(item[::2] if isinstance(item, Member) else item, kind, found)  # options hold nothing
        elif isinstance(item, Call):
            _collect(_parts(item), kind, found)


def _parts(call: Call) -> tuple[Any, ...]:
    return _getter(cast(Hashable, type(call)))(call)


@cache
def _getter(kind: Any) -> Callable[[Any], tuple[Any, ...]]:
    """What gives the fields of such a call."""
    names = [field.name for field in fields(kind)]
    return attrgetter(*names) if len(names) > 1 else lambda call: tuple(getattr(call, name) for name in names)


def views(item: Any) -> Iterator[View]:
    return leaves(item, View)


SHARED_COUNT = 2048
shared_view = lru_cache(SHARED_COUNT)(View)
"""Operators on all gradients have hundreds of views each. Sharing equal ones spares Python's collector a full pass."""


def with_views(
    call: AnyCall, convert: Callable[[View], Any], extents: Sequence[Any] = (), numbers: Sequence[Any] = ()
) -> AnyCall:
    """The same call with each view converted, arguments before results, and with these extents and coefficients."""
    return type(call)(*[_converted(part, convert, extents, numbers) for part in _parts(call)])


def _converted(item: Any, convert: Callable[[View], Any], extents: Sequence[Any], numbers: Sequence[Any]) -> Any:
    """A recursive closure would be a reference cycle, and keep the step's tensors alive. Autograd counts references."""
    if isinstance(item, View):
        return convert(item)
    if isinstance(item, Member):
        parameter, gradient = _converted((item.parameter, item.gradient), convert, (), ())
        return item._replace(parameter=parameter, gradient=gradient)
    if isinstance(item, tuple):
        return tuple([_converted(part, convert, extents, numbers) for part in item]) if item else item
    if extents and isinstance(item, Extent) and isinstance(item.slot, int):
        return Extent(extents[item.slot], item.slot)
    if numbers and isinstance(item, Number) and isinstance(item.slot, int):
        return Number(numbers[item.slot], item.slot)
    return item


def cost_key(target: str, call: Call | None, sizes: bool = True) -> str:
    """Equal for calls that cost the same: the same kernel, layouts, aliasing and switches. Coefficients may differ.

    Without `sizes`, it is equal for calls that differ in their sizes alone.
    """
    numbers: dict[int, int] = {}

    def plain(item: Any) -> Any:
        if isinstance(item, View):
            shape, stride, _, dtype, device, *flags = item.layout
            if not sizes:
                return len(shape), item.layout.is_contiguous, dtype
            return numbers.setdefault(item.value, len(numbers)), shape, stride, dtype, device.partition(":")[0], *flags
        if isinstance(item, tuple):
            return tuple(map(plain, item))
        if isinstance(item, Constant):
            return str(item.name).partition(":")[0]  # each rank has its own GPU
        if isinstance(item, Number | Extent):
            if not sizes:
                return None
            if isinstance(item, Number) and not target.startswith("aten."):  # such as a step count
                return type(item.value).__name__ * bool(item.value)
            item = item.value
        return "float" if isinstance(item, float) and item and "pow" not in target else item

    if isinstance(call, KernelCall):
        return repr((target, plain(call.args), plain(call.kwargs), call.grad, call.switches + call.autocast))
    if isinstance(call, UpdateCall):
        members = tuple((member.parameter, member.options) for member in call.members)
        return repr(
            (target, call.optimizer, plain(members), plain(call.tensors), call.separable, call.switches, call.rows)
        )
    return repr((target, plain(tuple(views(call)))))


@cache
def _item_bytes(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1
