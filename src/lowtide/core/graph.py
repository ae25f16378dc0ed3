"""A whole step as operators over values.

A storage is a block of bytes, and a value is one version of it. An in-place operator destroys one value and makes
the next in the same bytes, so one rule covers every hazard: an operator finds the values that it reads resident.
Views are not operators. Operators are listed in eager's order, which is always valid.
"""

import hashlib
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from lowtide.core.errors import InputError, unknown

ALIGNMENTS_BYTES = {"cpu": 64, "cuda": 512}
"""The devices that a step can run on, and the alignment of PyTorch's allocator for each."""
ASSUMED_GPU = "cuda"
"""As a graph's device, with no index: it was recorded with no GPU, and its costs can only be estimated."""
LEAST_HOME_BYTES = 2**16
"""A smaller tensor is not worth a transfer, and would waste much of its last page."""
GATHER = "lowtide.gather_shards.default"
"""The target of a sharded weight's all-gather; see `lowtide.ir.gather`."""
COLLECTIVE = "distributed."
"""How the target of an operator that involves other ranks begins. Its `moved_bytes` are those that it sends."""
WAIT = f"{COLLECTIVE}wait"


def allocation_bytes(size_bytes: int, device: str) -> int:
    """What a storage takes on this device. A GPU's allocator hands out whole units."""
    unit = ALIGNMENTS_BYTES["cuda"] if device.startswith("cuda") else 1
    return -(-size_bytes // unit) * unit


class Role(StrEnum):
    PARAMETER = "parameter"
    BUFFER = "buffer"
    OPTIMIZER_STATE = "optimizer_state"
    INPUT = "input"
    ACTIVATION = "activation"
    GRADIENT = "gradient"


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


@dataclass(frozen=True, slots=True)
class Storage:
    size_bytes: int
    role: Role = Role.ACTIVATION
    name: str = ""
    spillable: bool = True
    eager_until: int | None = None
    """The last operator during which eager still holds it, where that is later than its last use."""
    eager_keeps: bool = False
    """Eager holds these bytes from one step to the next, as DistributedDataParallel does its buckets."""
    added: bool = False
    """A rewrite added it, so it is no part of eager's peak."""


@dataclass(frozen=True, slots=True)
class Call:
    """How to run an operator. `lowtide.ir.calls` has the kinds; solvers never look inside."""

    @property
    def is_narrow(self) -> bool:
        """Whether its arithmetic is on numbers of 16 bits or fewer."""
        return False


@dataclass(frozen=True, slots=True)
class Operator:
    name: str | int
    """Its stable id: unique in its graph, and kept by rewrites. Plan files use it."""
    reads: tuple[int, ...] = ()
    """Every value that must be resident, each once, including those that it destroys."""
    makes: tuple[int, ...] = ()
    """Values in new storages."""
    writes: tuple[tuple[int, int], ...] = ()
    """In-place writes, as (destroyed value, next value of the same storage)."""
    overwrites: int | None = None
    """A read value whose bytes the only result takes over, whenever this instruction is that copy's last use."""
    once: bool = False
    """It must never be recomputed."""
    random: bool = False
    """It draws from a generator: first runs of random operators keep eager's order."""
    after: tuple[int, ...] = ()
    """Operators whose first run must come before its own, though no value links them."""
    target: str = ""
    phase: Phase = Phase.FORWARD
    module: str = ""
    flops: int = 0
    moved_bytes: int = 0
    call: Call | None = None
    link_bytes_per_s: float | None = None
    """For one that communicates, if the user has named a rate."""

    @property
    def communicates(self) -> bool:
        return self.target == GATHER or self.target.startswith(COLLECTIVE)

    @property
    def results(self) -> tuple[int, ...]:
        return self.makes + tuple(new for _, new in self.writes)


@dataclass(frozen=True, slots=True)
class Cut:
    """Operators that run tile by tile, along an axis that they share."""

    operators: tuple[str, ...]
    labels: tuple[tuple[int, ...], ...]
    """For each operator, the dimensions that make up the axis, as `lowtide.ir.dimensions` labels them."""
    count: int
    even: bool = False
    """The tiles are equal. Otherwise they start at multiples of eight rows."""

    def __post_init__(self) -> None:
        if self.count < 2 or len(self.labels) != len(self.operators) or not all(self.labels):
            raise InputError("a cut needs two tiles or more, and labels for each of its operators")


@dataclass(frozen=True, slots=True)
class Narrowing:
    """A scratch matrix that gets shorter rows. The first operator makes it, and the others use it."""

    operators: tuple[str, ...]
    width: int
    renewed: bool = False
    """It keeps its rows. Instead each operator that overwrites it gets a new one, which a cut can then reach."""


@dataclass(frozen=True, slots=True)
class RowUpdate:
    """An optimizer's update of one parameter that runs this many rows at a time."""

    operator: str
    rows: int

    def __post_init__(self) -> None:
        if self.rows < 1:
            raise InputError("an update needs one row or more at a time")


@dataclass(frozen=True, slots=True)
class Fusion:
    """Operators that run as one kernel."""

    operators: tuple[str, ...]
    repeated: tuple[str, ...] = ()
    """Cheap operators of the forward that it does again first, so that their results need not be kept."""


@dataclass(frozen=True, slots=True)
class Tiling:
    """How a graph's large operators are made smaller, and then its small ones fewer."""

    cuts: tuple[Cut, ...] = ()
    narrowings: tuple[Narrowing, ...] = ()
    exact: bool = True
    """It keeps eager's bits."""
    eager_peak_bytes: int = 0
    """That of the graph before it was cut, without workspaces."""
    added_time: float = 0.0
    """The share of that graph's time that copies and launches add, by the roofline."""
    updates: tuple[RowUpdate, ...] = ()
    fusions: tuple[Fusion, ...] = ()

    def recipe(self) -> "Tiling":
        """Without the figures of one batch."""
        return replace(self, eager_peak_bytes=0, added_time=0.0)


@dataclass(frozen=True, slots=True)
class Homes:
    """The storages that are at home between steps: in the host's memory beside a GPU, and in a file beside a CPU."""

    fetched: tuple[int, ...] = ()
    """Such a storage counts as spilled when the step begins, and its last value must be spilled when it ends."""
    streamed: tuple[int, ...] = ()
    """It is never resident. Each operator that uses it takes a few rows at a time into its workspace."""

    @property
    def storages(self) -> tuple[int, ...]:
        return self.fetched + self.streamed


NO_HOMES = Homes()


@dataclass(frozen=True)
class Graph:
    storages: tuple[Storage, ...]
    values: tuple[int, ...]
    """The storage of each value."""
    operators: tuple[Operator, ...]
    outputs: tuple[int, ...] = ()
    """Values that are resident when the step ends: results, inputs, and the last version of all state."""
    alignment_bytes: int | None = 64
    """None for an abstract graph, whose plans have no addresses."""
    name: str = ""
    device: str = "cpu"
    """Where its tensors are, such as `cuda:0`. Any that stay on the host beside a GPU are counted too."""
    tiling: Tiling | None = None
    homes: Homes = NO_HOMES
    """A plan's choice, and so no part of the digest."""

    def __post_init__(self) -> None:
        _validate(self)

    @cached_property
    def sizes_bytes(self) -> tuple[int, ...]:
        """What each value takes while it is resident."""
        streamed = set(self.homes.streamed)
        return tuple(0 if at in streamed else self.storages[at].size_bytes for at in self.values)

    @cached_property
    def away(self) -> frozenset[int]:
        """The storages that are fetched from their homes."""
        return frozenset(self.homes.fetched)

    @property
    def home_bytes(self) -> int:
        lasting = {self.values[value] for value in self.outputs}
        return sum(self.storages[at].size_bytes for at in lasting.intersection(self.homes.storages))

    @cached_property
    def has_gathers(self) -> bool:
        """It is one rank's part of a sharded step."""
        return any(operator.target == GATHER for operator in self.operators)

    @cached_property
    def producers(self) -> dict[int, int]:
        """The operator that makes each value, in place or not."""
        return {value: index for index, operator in enumerate(self.operators) for value in operator.results}

    @cached_property
    def initial(self) -> tuple[int, ...]:
        """Values that exist when the step begins. They cannot be recomputed."""
        return tuple(value for value in range(len(self.values)) if value not in self.producers)

    @cached_property
    def held_storages(self) -> frozenset[int]:
        """Storages that exist before the step. Each is spilled to one place, so only its latest version is there."""
        return frozenset(self.values[value] for value in self.initial)

    @cached_property
    def resident_bytes(self) -> int:
        """Bytes that are resident both before and after the step: weights, optimizer state and inputs."""
        lasting = self.held_storages & {self.values[value] for value in self.outputs}
        return sum(self.storages[storage].size_bytes for storage in lasting.difference(self.homes.storages))

    @cached_property
    def first_run_order(self) -> tuple[tuple[int, int], ...]:
        """Pairs (earlier, later) of operators whose first runs are ordered by side effects or the generator."""
        random = [index for index, operator in enumerate(self.operators) if operator.random]
        explicit = [(earlier, index) for index, operator in enumerate(self.operators) for earlier in operator.after]
        return tuple(sorted({*explicit, *zip(random, random[1:], strict=False)}))  # noqa: RUF007

    @cached_property
    def digest(self) -> str:
        """Identifies all that a plan's validity depends on."""
        storages = [(storage.size_bytes, storage.spillable) for storage in self.storages]
        operators = [
            (op.name, op.reads, op.makes, op.writes, op.overwrites, op.once, op.random, op.after)
            for op in self.operators
        ]
        shape = (storages, self.values, operators, self.outputs, self.alignment_bytes)
        return hashlib.sha256(repr(shape).encode()).hexdigest()[:32]


def _validate(graph: Graph) -> None:
    """Refuse a graph whose own order cannot run, so that no solver has to."""
    if graph.alignment_bytes is not None and graph.alignment_bytes < 1:
        raise InputError(f"the alignment is {graph.alignment_bytes}; it must be at least 1")
    if graph.device.partition(":")[0] not in ALIGNMENTS_BYTES:
        raise unknown("device", graph.device, ALIGNMENTS_BYTES)
    for index, storage in enumerate(graph.storages):
        if storage.size_bytes < 0:
            raise InputError(f"storage {index} has a negative size")
        if not -1 <= (storage.eager_until or 0) <= len(graph.operators):
            raise InputError(f"storage {index} is held until an operator that does not exist")
    for value, home in enumerate(graph.values):
        if not 0 <= home < len(graph.storages):
            raise InputError(f"value {value} is in storage {home}, which does not exist")
    if not all(0 <= at < len(graph.storages) for at in graph.homes.storages):
        raise InputError("a storage that has a home does not exist")
    if len(graph.held_storages) != len(graph.initial):
        raise InputError("two values of one storage have no producer")
    resident, used, names = set(graph.initial), set(graph.held_storages), set()
    made: set[int] = set()
    for index, operator in enumerate(graph.operators):
        fault = "has the name of an earlier operator" if operator.name in names else None
        fault = fault or _fault(graph, index, resident, made, used)
        if fault:
            raise InputError(f"operator {operator.name!r} {fault}")
        names.add(operator.name)
        resident.difference_update(old for old, _ in operator.writes)
        resident.update(operator.results)
        made.update(operator.results)
        used.update(graph.values[value] for value in operator.makes)
    if missing := set(graph.outputs) - resident:
        raise InputError(f"output value {min(missing)} does not exist when the step ends")


def _fault(graph: Graph, index: int, resident: set[int], made: set[int], used: set[int]) -> str | None:
    operator = graph.operators[index]
    reads, results = set(operator.reads), operator.results
    if len(reads) != len(operator.reads):
        return "lists a value twice among its reads"
    if not reads <= resident:
        return f"reads value {min(reads - resident)}, which does not exist at that point"
    if not all(0 <= value < len(graph.values) and value not in made for value in results):
        return "makes a value that is unknown or was made before"
    if len({graph.values[value] for value in results}) != len(results):
        return "makes two values in one storage"
    if any(graph.values[value] in used for value in operator.makes):
        return "makes a new value in a storage that is already in use"
    for old, new in operator.writes:
        if old not in reads or graph.values[old] != graph.values[new]:
            return f"writes value {old} in place without reading it, or into another storage"
        if graph.values[old] in graph.held_storages and not operator.once:
            return "writes to state, so it must be marked `once`"
    if not all(0 <= earlier < index for earlier in operator.after):
        return "comes after an operator that is not listed before it"
    if operator.overwrites is not None:
        donor = operator.overwrites
        if donor not in reads or len(operator.makes) != 1 or operator.writes:
            return "may overwrite only a value that it reads, with its only result"
        if graph.values[donor] in graph.held_storages:
            return "may not overwrite state or an input"
        if graph.sizes_bytes[donor] != graph.sizes_bytes[operator.makes[0]]:
            return "may not overwrite a value of another size"
    return None
