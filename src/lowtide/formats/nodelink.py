"""Reads a graph file: lowtide's own, or NetworkX node-link as Checkmate and Moccasin write it.

In a node-link graph each node is an operator with one result, and each link a read. Such a graph has no addresses.
A key that would change the answer is honoured or refused; every other key is ignored.
"""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowtide.core.costs import Cost, Costs
from lowtide.core.errors import InputError
from lowtide.core.graph import Graph, Operator, Storage
from lowtide.formats.files import document_body, graph_from, naming, read_json

MAX_NODES = 2_000_000
MAX_LINKS = 20_000_000
MAX_TOTAL_BYTES = 2**60
MAX_TIME = 1e100

_UNSUPPORTED = {
    "param_cost": "memory for parameters",
    "cost_ram_parameters": "memory for parameters",
    "cost_ram_fixed": "fixed memory",
    "cost_ram_input": "memory for inputs",
}


@dataclass(frozen=True, slots=True)
class _Node:
    name: str | int
    size_bytes: int
    time: float


def read_problem(path: Path) -> tuple[Graph, Costs | None]:
    """The graph, and its costs if the file holds them, as a node-link file does."""
    data = read_json(path)
    with naming(path):
        if isinstance(data, dict) and "format" in data and "nodes" not in data:
            return graph_from(document_body(data, "graph")), None
        return _problem(_fields(data, "the file"), path.stem)


def _problem(document: dict[str, Any], default_name: str) -> tuple[Graph, Costs]:
    if "nodes" not in document:
        raise InputError('this is neither a lowtide graph nor a node-link graph: it has no list of "nodes"')
    if document.get("directed", True) not in (True, "true"):
        raise InputError('"directed" is not true, so the links do not say which node reads which')
    details = document.get("graph") or {}
    details = _fields(details, '"graph"')
    _refuse_unsupported(details, '"graph"')
    listed = _list(document, ("nodes",), MAX_NODES)
    nodes = [_node(_fields(item, f"nodes[{at}]"), f"nodes[{at}]") for at, item in enumerate(listed)]
    if not nodes:
        raise InputError('the list of "nodes" is empty')
    if sum(node.size_bytes for node in nodes) > MAX_TOTAL_BYTES:
        raise InputError("the nodes' sizes add up to more than the limit of 2^60 bytes")
    positions: dict[str, int] = {}
    for at, node in enumerate(nodes):
        if (first := positions.setdefault(str(node.name).strip(), at)) != at:
            raise InputError(f"nodes[{at}] has the id {node.name!r}, as nodes[{first}] does")
    reads = _reads(document, positions)
    order = _topological(nodes, reads)
    if details.get("order") is not None:
        order = _given_order(_list(details, ("order",), MAX_NODES), nodes, positions, reads)
    rank = {at: index for index, at in enumerate(order)}
    graph = Graph(
        storages=tuple(Storage(nodes[at].size_bytes, name=str(nodes[at].name)) for at in order),
        values=tuple(range(len(order))),
        operators=tuple(
            Operator(nodes[at].name, tuple(sorted(rank[source] for source in reads[at])), (rank[at],)) for at in order
        ),
        alignment_bytes=None,
        name=str(details.get("name") or default_name),
    )
    return graph, Costs(graph.digest, tuple(Cost(nodes[at].time) for at in order))


def _fields(item: Any, place: str) -> dict[str, Any]:
    """An object's fields, whatever the letter case of their keys and the spaces around them."""
    if not isinstance(item, dict):
        raise InputError(f"{place} holds {item!r:.40}, where a JSON object is expected")
    fields = {key.strip().lower(): value for key, value in item.items()}
    if len(fields) != len(item):
        raise InputError(f"{place} has two keys that differ only in letter case or spaces")
    return fields


def _pick(fields: dict[str, Any], keys: tuple[str, ...], place: str) -> Any:
    """The value under any of these synonyms, which must agree."""
    found = [key for key in keys if fields.get(key) is not None]
    if not found:
        raise InputError(f"{place} has no {' or '.join(map(repr, keys))}")
    if any(fields[key] != fields[found[0]] for key in found[1:]):
        raise InputError(f"{place} has both {found[0]!r} and {found[1]!r}, and they differ; keep one")
    return fields[found[0]]


def _list(fields: dict[str, Any], keys: tuple[str, ...], limit: int) -> list[Any]:
    items = _pick(fields, keys, "the graph")
    if not isinstance(items, list):
        raise InputError(f'"{keys[0]}" is {items!r:.40}, not a list')
    if len(items) > limit:
        raise InputError(f'"{keys[0]}" has {len(items):,} items, over the limit of {limit:,}')
    return items


def _refuse_unsupported(fields: dict[str, Any], place: str) -> None:
    for key, meaning in _UNSUPPORTED.items():
        if fields.get(key) not in (None, 0, "0"):
            raise InputError(
                f"{place} has {key} = {fields[key]!r:.40}, but {meaning} is not supported in a node-link graph; "
                "remove the key, and take those bytes off the budget"
            )


def _node(fields: dict[str, Any], place: str) -> _Node:
    name = _id(_pick(fields, ("id",) if "id" in fields or "name" not in fields else ("name",), place), place)
    place = f"{place} (id {name!r:.40})"
    _refuse_unsupported(fields, place)
    size = _number(_pick(fields, ("cost_ram", "out_cost"), place), f"the size of {place}", MAX_TOTAL_BYTES)
    if size != int(size):
        raise InputError(f"the size of {place} is {size}; give a whole number of bytes")
    time = _number(_pick(fields, ("cost_cpu", "duration"), place), f"the time of {place}", MAX_TIME)
    return _Node(name, int(size), float(time))


def _id(given: Any, place: str) -> str | int:
    if type(given) is float and given.is_integer():
        return int(given)
    if type(given) not in (str, int):
        raise InputError(f"{place} has the id {given!r:.40}; an id is a whole number or text")
    return given


def _number(given: Any, what: str, limit: float) -> int | float:
    try:
        number = (int if given.strip().isdecimal() else float)(given) if isinstance(given, str) else given
    except ValueError:
        number = math.nan
    if type(number) not in (int, float) or not 0 <= number <= limit:
        raise InputError(f"{what} is {given!r:.40}; give a number from 0 to {limit:.3g}")
    return number


def _position(given: Any, positions: dict[str, int], place: str) -> int:
    position = positions.get(str(_id(given, place)).strip())
    if position is None:
        raise InputError(f"{place} names the node {given!r:.40}, which does not exist")
    return position


def _reads(document: dict[str, Any], positions: dict[str, int]) -> list[set[int]]:
    reads: list[set[int]] = [set() for _ in positions]
    key = "links" if document.get("links") is not None else "edges"
    for at, item in enumerate(_list(document, ("links", "edges"), MAX_LINKS)):
        place = f"{key}[{at}]"
        fields = _fields(item, place)
        source = _position(_pick(fields, ("source", "0"), place), positions, place)
        reads[_position(_pick(fields, ("target", "1"), place), positions, place)].add(source)
    return reads


def _topological(nodes: list[_Node], reads: list[set[int]]) -> list[int]:
    """The file's own order if that is valid; otherwise the first listed of the ready nodes goes next (Kahn)."""
    readers: list[list[int]] = [[] for _ in nodes]
    for at, sources in enumerate(reads):
        for source in sources:
            readers[source].append(at)
    missing = [len(sources) for sources in reads]
    ready, order = [at for at, count in enumerate(missing) if not count], []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            missing[reader] -= 1
            if not missing[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        cycle = [repr(nodes[at].name) for at in _cycle(reads, {at for at, count in enumerate(missing) if count})]
        shown = cycle if len(cycle) <= 10 else [*cycle[:9], "..."]
        raise InputError(f"the links form a cycle: {' -> '.join([*shown, cycle[0]])}")
    return order


def _cycle(reads: list[set[int]], stuck: set[int]) -> Iterable[int]:
    """Every stuck node reads another, so walking back from one must come round."""
    seen: dict[int, int] = {}
    at = min(stuck)
    while at not in seen:
        seen[at] = len(seen)
        at = min(reads[at] & stuck)
    return reversed(list(seen)[seen[at] :])


def _given_order(names: list[Any], nodes: list[_Node], positions: dict[str, int], reads: list[set[int]]) -> list[int]:
    order: dict[int, None] = {}
    for index, name in enumerate(names):
        place = f"graph.order[{index}]"
        at = _position(name, positions, place)
        if at in order:
            raise InputError(f"{place} lists the node {name!r} a second time")
        if late := [source for source in reads[at] if source not in order]:
            raise InputError(f"{place} runs the node {name!r} before its input {nodes[min(late)].name!r}")
        order[at] = None
    if len(order) < len(nodes):
        raise InputError(f"graph.order leaves out the node {nodes[min(set(range(len(nodes))) - set(order))].name!r}")
    return list(order)
