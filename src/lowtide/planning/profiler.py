"""The costs of a step's graphs: from memory, from disk, or measured beside the real model."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from lowtide.capture import shapes
from lowtide.core.account import Activity, charged
from lowtide.core.budget import Budget
from lowtide.core.costs import Costs, estimate
from lowtide.core.errors import CaptureError
from lowtide.core.graph import Graph, Operator
from lowtide.device.find import require_device
from lowtide.distributed.agreement import Agreement
from lowtide.formats.records import from_json, to_json
from lowtide.ir import switches
from lowtide.ir.calls import FUSED, KernelCall, cost_key, views
from lowtide.measure.operators import Measurement, operand_bytes
from lowtide.measure.profile import Live, ProfileSettings, profile
from lowtide.planning.homes import floor_with_homes
from lowtide.planning.options import Options
from lowtide.planning.store import Entry, digest, keep_latest
from lowtide.solve.homes import HomeChoices
from lowtide.solve.remat.floor import peak_floor

MAX_MEASUREMENTS = 5000


@dataclass(frozen=True)
class LiveCall:
    """What a real call lends to planning."""

    weights: Mapping[int, torch.Tensor]
    """By storage. They are read in place of scratch copies."""
    state_spilled: Callable[[], AbstractContextManager[object]]
    agreement: Agreement
    """Among the ranks that must end with the same plan."""
    line_of: Callable[[Operator], tuple[str, int] | None]
    """The file and line that have issued it."""
    homes: Callable[[], HomeChoices] = HomeChoices


class LayoutSurprise(CaptureError):
    """The paths that are known rest on a wrong layout, and must be forgotten."""


class Profiler:
    def __init__(self, options: Options) -> None:
        self.set_options(options)
        self.known: dict[str, Costs] = {}
        """By the key of their entry."""
        self.has_fitted = False
        """Whether any plan was within the budget."""
        self._measurements: dict[object, dict[str, Measurement]] = {}
        self._surprises: set[str] = set()

    def set_options(self, options: Options) -> None:
        self._budget_bytes, self._spill = options.budget.size_bytes, options.spill

    @property
    def max_operator_bytes(self) -> float:
        """A huge operator is not run for a measurement. Before any plan has fitted, one over the budget still is, so
        that a refusal can name a budget that will do."""
        if not self._budget_bytes or self.has_fitted:
            return self._budget_bytes or math.inf
        device = require_device("cuda" if torch.cuda.is_initialized() else "cpu")
        return max(2 * self._budget_bytes, device.memory_bytes() / 8)

    def costs(self, graph: Graph, entry: Entry, call: LiveCall) -> Costs:
        stored = self.known.get(entry.key) or entry.costs()
        is_stale = entry.key not in self.known and any(_is_per_process(each, entry) for each in graph.operators)
        if (costs := stored) is None or is_stale:
            guess = estimate(graph)
            if self.has_fitted and self._floor_bytes(graph, guess, call) > self.max_operator_bytes:
                return guess  # it will be refused, and measuring it would break the budget
            known = self._known_kernels(graph)
            for operator, cost in zip(graph.operators, stored.operators, strict=True) if stored else ():
                if cost.measured and not _is_per_process(operator, entry):
                    known.setdefault(cost_key(operator.target, operator.call), Measurement(cost))
            costs, complete = self._measure(graph, known, call)
            costs = self._after_surprises(graph, costs, known)
            if not complete:
                return costs
            if stored and _allocates_alike(stored, costs):  # so that the stored plans serve too
                costs = stored
            if not costs.was_busy:
                entry.save_costs(costs)
        return keep_latest(self.known, entry.key, costs)

    def _floor_bytes(self, graph: Graph, costs: Costs, call: LiveCall) -> int:
        if self._spill or call.homes().taken:
            return floor_with_homes(graph, costs, call.homes()).size_bytes
        return peak_floor(graph, costs, spill=False).size_bytes

    def kernel_costs(self, graph: Graph, weights: Mapping[int, torch.Tensor]) -> Costs:
        """For a graph that only lists kernels, and is not stored."""
        if native := require_device(graph.device).arena():
            native.release()
        known = self._known_kernels(graph)
        return self._after_surprises(graph, self._profile(graph, known, weights, transfers=False)[0], known)

    def _known_kernels(self, graph: Graph) -> dict[str, Measurement]:
        known = self._measurements.setdefault((require_device(graph.device).hardware(), switches.current()), {})
        if len(known) > MAX_MEASUREMENTS:
            known.clear()
        return known

    def agreed_costs(self, graph: Graph, entry: Entry, call: LiveCall, budget: Budget) -> tuple[Costs, Costs]:
        """Those for all ranks, and this rank's own. Of the ranks that need one profile, one makes it for the others."""

        def taken(data: Any) -> Costs:
            return keep_latest(self.known, entry.key, from_json(Costs, data))

        key, ranks = digest(entry.key, budget), call.agreement
        own = ranks.once(key, partial(self.costs, graph, entry, call), to_json, taken)
        return _for_all([from_json(Costs, each) for each in ranks.results_of_other_ranks(graph.digest, key)], own), own

    def _measure(self, graph: Graph, known: dict[str, Measurement], call: LiveCall) -> tuple[Costs, bool]:
        # A budget that relies on spills may leave no room for an operator beside the whole state.
        largest_bytes = max((operand_bytes(graph, operator) for operator in graph.operators), default=0)
        state_bytes = graph.resident_bytes - sum(graph.storages[at].size_bytes for at in call.homes().taken)
        is_crowded = self._spill and state_bytes + 2 * largest_bytes > (self._budget_bytes or 0)
        staying = {at: each for at, each in call.weights.items() if not (is_crowded and graph.storages[at].spillable)}
        if native := require_device(graph.device).arena():
            native.release()
        with call.state_spilled() if is_crowded else nullcontext():
            return self._profile(graph, known, staying, self._spill or bool(call.homes().taken))

    def _profile(
        self, graph: Graph, known: dict[str, Measurement], weights: Mapping[int, torch.Tensor], transfers: bool
    ) -> tuple[Costs, bool]:
        """The costs, and whether they are complete."""
        limit_bytes = self.max_operator_bytes
        settings = ProfileSettings(
            graph.device, repeats=2, max_operator_s=math.inf, max_operator_bytes=limit_bytes, transfers=transfers
        )
        with charged(Activity.MEASURING):
            costs = profile(graph, settings, known, live := Live(weights))
        if live.starved:
            warnings.warn(
                f"lowtide ran out of memory while it measured {live.starved[0]}, so the plan leaves out its workspace "
                "and may exceed the budget. Free some memory, and plan again.",
                stacklevel=1,
            )
        skipped = (op for op, cost in zip(graph.operators, costs.operators, strict=True) if not cost.measured)
        return costs, not live.starved and all(operand_bytes(graph, operator) <= limit_bytes for operator in skipped)

    def _after_surprises(self, graph: Graph, costs: Costs, known: dict[str, Measurement]) -> Costs:
        """A kernel whose real layout is not the recorded one is refused once, and recorded from a real run after that.

        If only its storage is larger, or it still differs, its cost counts as estimated.
        A plan copies the results of such a kernel into place.
        """
        operators, wrong = list(costs.operators), {key for key, found in known.items() if found.real_results}
        new = []
        for at, operator in enumerate(graph.operators if wrong else ()):
            if isinstance(call := operator.call, KernelCall) and (key := cost_key(operator.target, call)) in wrong:
                operators[at] = replace(operators[at], measured=False)
                pairs = zip(call.results, known[key].real_results or (), strict=True)
                unseen = all(real[0].addressing() == view.layout.addressing() for view, real in pairs if view and real)
                unseen |= any(not isinstance(view.slot, int) for view in views(call))  # nor a tile, nor a fused run
                if key not in self._surprises and not unseen:  # the step cannot have seen a storage's size
                    shapes.distrust(operator.target, call, switches.changed(switches.current(), call.switches))
                    new.append((key, operator.target))
        for key, _ in new:
            self._surprises.add(key)
            known.pop(key, None)
        if new:
            raise LayoutSurprise(
                f"{new[0][1]} gives its result another layout than PyTorch said it would, and the step has seen the "
                "wrong one. lowtide knows the real one now: call the step again."
            )
        return replace(costs, operators=tuple(operators))


def _is_per_process(operator: Operator, entry: Entry) -> bool:
    """Whether a stored cost may not hold here: a fused run must compile again, and cuDNN may pick another kernel."""
    return operator.target == FUSED or (entry.tunes_kernels and "convolution" in operator.target)


def _allocates_alike(one: Costs, other: Costs) -> bool:
    pairs = zip(one.operators, other.operators, strict=True)
    return all(
        (a.workspace_bytes, a.requests, a.measured) == (b.workspace_bytes, b.requests, b.measured) for a, b in pairs
    )


def with_own_requests(common: Costs, own: Costs) -> Costs:
    """Where a kernel allocates, and which layouts and bits it was seen to give, hold for one machine only."""
    if common is own:
        return own
    pairs = zip(common.operators, own.operators, strict=True)
    operators = (
        replace(
            theirs,
            measured=mine.measured,
            requests=mine.requests,
            shortcut_s=mine.shortcut_s and min(mine.shortcut_s, theirs.time_s),
        )
        for theirs, mine in pairs
    )
    return replace(common, operators=tuple(operators))


def _for_all(profiles: list[Costs], own: Costs) -> Costs:
    """Costs whose plan suits ranks on different machines: the first one's times, and the largest workspaces."""
    profiles = [each for each in profiles if each.graph_digest == own.graph_digest]
    if profiles in ([], [own]):
        return own
    operators = (
        replace(alike[0], workspace_bytes=max(cost.workspace_bytes for cost in alike))
        for alike in zip(*(each.operators for each in (*profiles, own)), strict=True)
    )
    return replace(profiles[0], operators=tuple(operators))
