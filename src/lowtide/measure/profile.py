"""A graph's costs on this machine: each distinct operator measured once, and the rest estimated and marked so."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from lowtide import private
from lowtide.core.costs import ROOFLINES, Cost, Costs, Roofline, Transfers
from lowtide.core.errors import InputError
from lowtide.core.graph import ASSUMED_GPU, GATHER, Graph, allocation_bytes
from lowtide.core.progress import working
from lowtide.device.find import require_device
from lowtide.device.interface import Device, is_out_of_memory
from lowtide.ir import loss_gradient, scratch, switches  # noqa: F401  (the first registers a kernel)
from lowtide.ir.calls import TRITON, UPDATE, KernelCall, PythonCall, UpdateCall, cost_key
from lowtide.ir.tensors import is_registered
from lowtide.measure.load import is_busy
from lowtide.measure.operators import Measurement, Timing, Weights, measure_kernel, measure_update, operand_bytes
from lowtide.measure.rates import Rates
from lowtide.measure.transfers import measure_transfers

_MEASURING = threading.RLock()
_CHEAP_S = 1e-3
"""An operator this quick is measured even after `max_total_s`."""
_PROBE_EVERY_S = 0.5
_COLLECTIVE_LATENCY_S = 2e-4


@dataclass(frozen=True)
class ProfileSettings:
    device: str = "cpu"
    threads: int | None = None
    warm_up: int = 1
    repeats: int = 3
    max_operator_s: float = 5.0
    """An operator that is expected to take longer, or that needs more bytes, is estimated."""
    max_operator_bytes: float = 3 * 2**30
    transfers: bool = True
    max_total_s: float = math.inf
    """An allowance for the whole profile. It goes to the cheapest operators first, and the rest are estimated."""

    def __post_init__(self) -> None:
        require_device(self.device)
        for name in ("threads", "warm_up", "repeats"):
            count = getattr(self, name)
            if not (type(count) is int and count >= 1) and (name, count) != ("threads", None):
                raise InputError(f"{name} is {count!r}; it must be a whole number above zero")
        for name in ("max_operator_s", "max_operator_bytes", "max_total_s"):
            limit = getattr(self, name)
            if type(limit) not in (int, float) or not limit >= 0:
                raise InputError(f"{name} is {limit!r}; it must be a number, zero or more")


@dataclass(frozen=True)
class Live:
    """Real objects of a step in this process. They are only read."""

    weights: Weights = None
    starved: list[str] = field(default_factory=list)
    """Gains each kernel that found no memory beside them."""


def profile(
    graph: Graph,
    settings: ProfileSettings,
    known: dict[str, Measurement] | None = None,
    live: Live | None = None,
) -> Costs:
    """`known` holds earlier measurements under the same settings, by kernel key, and gains the new ones."""
    if any(operator.call is None for operator in graph.operators):
        raise InputError("this graph does not say how to run its operators, so its costs cannot be measured")
    device, kind = require_device(settings.device), graph.device.partition(":")[0]
    if device.place.type != kind:
        raise InputError(f"this graph was captured for {kind}, so it cannot be measured on {settings.device}")
    if graph.device == ASSUMED_GPU:
        raise InputError(
            "this graph was captured with no GPU, so its costs can only be estimated. Capture it again here"
        )
    device, nominal = require_device(graph.device), ROOFLINES[kind]
    known = {} if known is None else known
    keys = [cost_key(operator.target, operator.call) for operator in graph.operators]
    distinct = {key: at for at, key in enumerate(keys)}
    missing = distinct.keys() - known.keys()
    total, misrecorded = len(missing), set[int]()
    rates, deadline_s = Rates(nominal), time.perf_counter() + settings.max_total_s
    for key in distinct.keys() & known.keys():
        rates.add(graph.operators[distinct[key]], known[key].cost.time_s)
    with working("measuring operators") as task, undisturbed(settings.threads):
        watch = _LoadWatch(graph, device, settings, live or Live(), known, rates)
        for at in _order(graph, nominal, settings):
            key, operator = keys[at], graph.operators[at]
            # A kernel may trust the size of what another made for it, and crash on scratch data of the wrong size.
            if key in missing and misrecorded.isdisjoint(operator.reads):
                task.advance(total - len(missing), total)
                missing.remove(key)
                left_s = (deadline_s - time.perf_counter()) / 2  # it runs twice at least
                in_time = rates.time_s(operator) <= min(settings.max_operator_s, max(left_s, _CHEAP_S))
                # An update is scaled up from a few rows, so it is quick whatever its size.
                if in_time or operator.target == UPDATE:
                    watch.measure(key, at)
            if key not in known or known[key].real_results:
                misrecorded.update(value for value in operator.makes if _is_token(graph, value))
        watch.look_back()
        transfers = measure_transfers(device) if settings.transfers else Transfers()
        machine = device.hardware()
    device.trim()
    costs = (
        known[key].cost if key in known else Cost(rates.time_s(operator))
        for key, operator in zip(keys, graph.operators, strict=True)
    )
    if live is None and (overhead_bytes := device.overhead_bytes()):  # a real step's graph has a storage for them
        costs = (replace(cost, workspace_bytes=cost.workspace_bytes + overhead_bytes) for cost in costs)
    was_busy = any(known[key].was_busy for key in distinct.keys() & known.keys())
    return Costs(graph.digest, tuple(costs), transfers, kind, machine, was_busy=was_busy)


@dataclass
class _LoadWatch:
    """Measures operators into `known`. Those that other work may have slowed unnoticed are measured again."""

    graph: Graph
    device: Device
    settings: ProfileSettings
    live: Live
    known: dict[str, Measurement]
    rates: Rates
    _is_busy: bool | None = None
    _probed_s: float = 0.0
    _unconfirmed: dict[str, int] = field(default_factory=dict)

    def measure(self, key: str, index: int) -> None:
        if self._is_busy is None or time.perf_counter() > self._probed_s + _PROBE_EVERY_S:
            self._probe()
        timing = Timing(self.settings.warm_up, self.settings.repeats, bool(self._is_busy))
        if found := _measure(self.graph, index, self.device, self.settings, timing, self.live):
            self.known[key] = replace(found, was_busy=timing.is_busy)
            self.rates.add(self.graph.operators[index], found.cost.time_s)
            self._unconfirmed[key] = index

    def look_back(self) -> None:
        if self._unconfirmed:
            self._probe()

    def _probe(self) -> None:
        """If the load has come or gone since the last probe, it is not known which measurements it has met."""
        was_busy, self._is_busy = self._is_busy, is_busy(self.device)
        doubtful, self._unconfirmed = self._unconfirmed if self._is_busy != was_busy else {}, {}
        self._probed_s = math.inf  # no probe meanwhile
        for key, index in doubtful.items():
            self.measure(key, index)
        self._probed_s = time.perf_counter()


def _is_token(graph: Graph, value: int) -> bool:
    """Whether it may stand for what a fake kernel cannot know: a library's reserve, or a seed that is on the host."""
    return graph.sizes_bytes[value] <= (0 if graph.device == "cpu" else allocation_bytes(1, graph.device))


def _order(graph: Graph, nominal: Roofline, settings: ProfileSettings) -> list[int]:
    """Under a time limit, the cheapest first, so that the dear ones are judged by rates that were really reached."""
    if min(settings.max_operator_s, settings.max_total_s) == math.inf:
        return list(range(len(graph.operators)))
    times_s: list[float] = []
    for operator in graph.operators:  # the reader of a token stays after its maker, which may be misrecorded
        makers = [graph.producers[v] for v in operator.reads if _is_token(graph, v) and v in graph.producers]
        times_s.append(max([nominal.time_s(operator), *(times_s[at] for at in makers)]))
    return sorted(range(len(times_s)), key=times_s.__getitem__)


def hardware(device: str = "cpu") -> str:
    return require_device(device).hardware()


@contextmanager
def undisturbed(threads: int | None) -> Iterator[None]:
    """Plain PyTorch, whatever modes the caller is in. One thread measures at a time."""
    with (
        _MEASURING,
        private.without_modes(),
        torch.inference_mode(False),
        private.usual_dispatch(),
        switches.switched(switches.current(), (("threads", threads),) if threads else ()),
    ):
        yield


def _measure(
    graph: Graph, index: int, device: Device, settings: ProfileSettings, timing: Timing, live: Live
) -> Measurement | None:
    """None where it cannot be run on scratch data, or should not be."""
    operator = graph.operators[index]
    if isinstance(call := operator.call, PythonCall):
        return Measurement(Cost(0.0, measured=True))
    if isinstance(call, UpdateCall) and call.separable and hasattr(torch.optim, call.optimizer):
        with switches.switched(switches.current(), call.switches):
            return Measurement(measure_update(call, device, timing))
    if not isinstance(call, KernelCall) or operator.target == TRITON:
        return None
    if not operator.target.startswith("aten.") and not is_registered(operator.target):  # its library is not imported
        return None
    if operand_bytes(graph, operator) > settings.max_operator_bytes or not scratch.can_run(operator.target, call):
        return None
    try:
        with switches.switched(switches.current(), call.switches):
            found = measure_kernel(graph, operator, device, timing, live.weights)
    except (RuntimeError, IndexError, ValueError, OSError) as error:  # it may want special data, or find no memory
        if is_out_of_memory(error):
            live.starved.append(operator.target)
        return None
    if operator.target == GATHER:  # only its copy was measured
        link_s = _COLLECTIVE_LATENCY_S + ROOFLINES[device.place.type].time_s(operator)
        return replace(found, cost=replace(found.cost, time_s=found.cost.time_s + link_s))
    return found
