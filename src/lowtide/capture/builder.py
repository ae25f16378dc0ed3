"""Keeps the books while a step is recorded: which storage each tensor is in, and its current value.

Aliasing is learnt from the identity of storages. The builder holds no tensor that the step makes, so autograd
sees the reference counts that it sees in eager, and a storage's death marks where eager would free it.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from lowtide.capture import private
from lowtide.capture.calls import Layout, View, start_bytes_of
from lowtide.core.graph import ALIGNMENTS_BYTES, ASSUMED_GPU, Graph, Operator, Role, Storage, allocation_bytes


class Unsupported(Exception):
    """Something that a plan cannot replay. The recorder adds the user's line."""


@dataclass(frozen=True)
class Outside:
    """A tensor that existed before the step. Its value's bytes start at its first element."""

    value: int
    tensor: torch.Tensor
    twin: torch.Tensor
    start_bytes: int


class Builder:
    def __init__(self, device: torch.device) -> None:
        self.fake_mode = private.FakeTensorMode(allow_fallback_kernels=False)
        self.storages: list[Storage] = []
        self.values: list[int] = []
        self.operators: list[Operator] = []
        self.current: list[int] = []
        """The latest value of each storage."""
        self.held: set[int] = set()
        self.device = device
        """The step's GPU, once a tensor is on one."""
        self.on_host: set[int] = set()
        self.outside: dict[tuple[int, Layout], Outside] = {}
        self.donors: dict[int, list[int]] = {}
        """For an operator, the values that its result could be written over."""
        self.silent_writers: dict[int, list[int]] = defaultdict(list)
        self._alive: dict[int, tuple[int, weakref.ref]] = {}

    @property
    def is_assumed(self) -> bool:
        """Whether tensors on the CPU stand for those of a GPU that is not there."""
        return str(self.device) == ASSUMED_GPU

    def is_on_host(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_cuda and not self.is_assumed

    def new_value(self, storage: Storage, held: bool = False) -> int:
        if held:
            self.held.add(len(self.storages))
        self.current.append(len(self.values))
        self.values.append(len(self.storages))
        self.storages.append(storage)
        return self.current[-1]

    def next_version(self, value: int) -> tuple[int, int]:
        storage = self.values[value]
        self.current[storage] = len(self.values)
        self.values.append(storage)
        return value, self.current[storage]

    def storage_of(self, value: int) -> Storage:
        return self.storages[self.values[value]]

    def describe(self, value: int, **changes: object) -> None:
        storage = self.values[value]
        self.storages[storage] = replace(self.storages[storage], **changes)  # type: ignore[arg-type]

    def track(self, fake: torch.Tensor, storage: Storage, held: bool = False) -> int:
        """The first value of a fake tensor's storage, which is new."""
        key, index = private.identity(fake.untyped_storage()), len(self.storages)
        if fake.is_cuda:
            if self.device.index not in (None, fake.device.index):
                raise Unsupported(f"the step uses both {self.device} and {fake.device}. Give each GPU its own process")
            self.device = fake.device
        if self.is_on_host(fake):
            self.on_host.add(index)

        def freed(_: object) -> None:
            del self._alive[key]
            self.storages[index] = replace(self.storages[index], eager_until=len(self.operators) - 1)

        self._alive[key] = index, weakref.ref(fake.untyped_storage(), freed)
        return self.new_value(storage, held)

    def knows(self, tensor: torch.Tensor) -> bool:
        """Whether this is a fake tensor of this recording."""
        return isinstance(tensor, private.FakeTensor) and private.identity(tensor.untyped_storage()) in self._alive

    def fake(self, layout: Layout, size_bytes: int) -> torch.Tensor:
        with private.unrecorded():
            meta = layout.view(torch.UntypedStorage(size_bytes, device="meta"))
            return private.FakeTensor(self.fake_mode, meta, layout.device)

    def find(self, tensor: torch.Tensor) -> Outside | None:
        plain = tensor.layout is torch.strided and not tensor.is_nested
        return self.outside.get((private.identity(tensor.untyped_storage()), Layout.of(tensor))) if plain else None

    def adopt(self, tensor: torch.Tensor, role: Role = Role.BUFFER, name: str = "", spillable: bool = False) -> Outside:
        """Give a tensor from outside the step a value and a fake twin, unless it has them."""
        require_plain(tensor)
        if tensor.device.type not in ALIGNMENTS_BYTES:
            raise Unsupported(f"a tensor is on {tensor.device}, and only steps on the CPU or CUDA can be planned")
        if found := self.find(tensor):
            return found
        layout, real = Layout.of(tensor), tensor.untyped_storage()
        twin = self.fake(layout._replace(offset=0), layout.span_bytes)
        value = self.track(twin, Storage(layout.span_bytes, role, name, spillable and is_movable(tensor)), held=True)
        found = Outside(value, tensor, twin, start_bytes_of(tensor))
        self.outside[private.identity(real), layout] = found
        return found

    def twin(self, tensor: torch.Tensor) -> torch.Tensor:
        require_plain(tensor)
        return tensor if self.knows(tensor) else self.adopt(tensor).twin

    def view(self, tensor: torch.Tensor) -> View:
        fake = self.twin(tensor)
        storage, _ = self._alive[private.identity(fake.untyped_storage())]
        return View(self.current[storage], Layout.of(fake))

    def finish(self, outputs: Iterable[int], name: str) -> Graph:
        outputs = tuple(sorted(set(outputs)))
        storages, operators = list(self.storages), list(self.operators)
        for storage, _ in list(self._alive.values()):
            if storage not in self.held:
                storages[storage] = replace(storages[storage], eager_until=len(operators) - 1)
        for storage in self._overlapping() | self.silent_writers.keys():
            storages[storage] = replace(storages[storage], spillable=False)
        if self.device.type != "cpu":
            for at, each in enumerate(storages):
                size_bytes = allocation_bytes(each.size_bytes, self.device.type)
                # What is this small may really be on the host, such as a step count or an attention's seed.
                stays = at in self.on_host or size_bytes <= ALIGNMENTS_BYTES[self.device.type]
                storages[at] = replace(each, size_bytes=size_bytes, spillable=each.spillable and not stays)
        self._order_silent_writes(operators)
        last_reader = {value: index for index, operator in enumerate(operators) for value in operator.reads}
        for index, donors in self.donors.items():
            dying = [value for value in donors if last_reader[value] == index and value not in outputs]
            operators[index] = replace(operators[index], overwrites=(dying or donors)[0])
        place = ALIGNMENTS_BYTES[self.device.type], name, str(self.device)
        return Graph(tuple(storages), tuple(self.values), tuple(operators), outputs, *place)

    def _order_silent_writes(self, operators: list[Operator]) -> None:
        """Running statistics have no versions. Their users keep eager's order, and only a batch norm may repeat."""
        previous: dict[int, int] = {}
        for index, operator in enumerate(operators):
            touched = {self.values[value] for value in operator.reads} & self.silent_writers.keys()
            if touched:
                after = {*operator.after, *(previous[storage] for storage in touched if storage in previous)}
                once = operator.once or any(index not in self.silent_writers[storage] for storage in touched)
                operators[index] = replace(operator, after=tuple(sorted(after)), once=once)
                previous.update(dict.fromkeys(touched, index))

    def _overlapping(self) -> set[int]:
        """Storages that share real memory. They count as separate, which is sound while neither is written."""
        spans = defaultdict(list)
        for (real, layout), found in self.outside.items():
            spans[real].append((found.start_bytes, found.start_bytes + layout.span_bytes, found.value))
        sharing: set[int] = set()
        for group in spans.values():
            reach, widest = 0, 0
            for start, stop, value in sorted(group):
                if start < min(reach, stop):
                    sharing.update((widest, value))
                if stop > reach:
                    reach, widest = stop, value
        for value in sharing:
            storage = self.values[value]
            if self.current[storage] != value or storage in self.silent_writers:
                name = self.storages[storage].name or "a tensor"
                raise Unsupported(
                    f"the step writes to {name}, which shares memory with another tensor from outside the step. "
                    "Take the view inside the step, or clone one of them"
                )
        return {self.values[value] for value in sharing}


def require_plain(tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Unsupported(
            "sparse, nested and quantized tensors cannot be planned. Use dense ones (for an embedding, sparse=False)"
        )
    if (
        type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        and type(tensor) is not private.FakeTensor
    ):
        use = " (tensor parallelism or FSDP)" * (type(tensor).__name__ == "DTensor")
        raise Unsupported(f"the tensor subclass {type(tensor).__name__}{use} cannot be planned. Use plain tensors")
    if torch.nn.parameter.is_lazy(tensor):
        raise Unsupported("a lazy module has no weights yet. Call the model once before the first step")


def owns_storage(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == Layout.of(tensor).span_bytes


def is_movable(tensor: torch.Tensor) -> bool:
    """Whether it has a storage to itself, which can be emptied and filled again. A GPU's all count as shared."""
    storage = tensor.untyped_storage()
    return owns_storage(tensor) and storage.resizable() and (tensor.is_cuda or not storage.is_shared())
