"""Graphs, profiles and plans as versioned JSON. A file is written whole or not at all."""

import json
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from lowtide.core.budget import format_bytes
from lowtide.core.check import check
from lowtide.core.costs import Costs
from lowtide.core.errors import InputError, PlanError, for_another_graph
from lowtide.core.graph import Graph, Tiling
from lowtide.core.plan import Action, Groups, Instruction, Plan
from lowtide.formats.records import from_json, to_json
from lowtide.ir.encoding import decode_call, encode_call

VERSIONS = {"graph": 3, "profile": 3, "plan": 3}
"""The version that is written, where it is not 1. Each is a superset of those before it, so all can be read."""
MAX_FILE_BYTES = 2**30
_MEMORY_PER_BYTE = 25
"""About what a byte of JSON or CSV takes once it is a graph or a table."""


def cache_folder(purpose: str) -> Path:
    """Where compiled code and plans are kept between processes. Deleting it costs only time."""
    if chosen := os.environ.get("LOWTIDE_CACHE"):
        return Path(chosen, purpose)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lowtide", purpose)
    except RuntimeError:  # no home, as in some containers; nothing can be written under the null device
        return Path(os.devnull, purpose)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Replace the file in one move, so that a killed process leaves the old one or the new one."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            path.write_bytes(content)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def read_bytes(path: Path, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    most_bytes = min(max_bytes, _usable_bytes() // _MEMORY_PER_BYTE)
    try:
        size_bytes = path.stat().st_size if path.is_file() else most_bytes  # a pipe or a device tells none
        with path.open("rb") as file:
            content = file.read(size_bytes + 1) if size_bytes <= most_bytes else b""
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if max(size_bytes, len(content)) > most_bytes:
        cause = f", as reading it takes {_MEMORY_PER_BYTE} times its size in memory" * (most_bytes < max_bytes)
        raise InputError(f"{path} is larger than the limit of {format_bytes(most_bytes)}{cause}")
    return content


def _usable_bytes() -> int:
    """The machine's memory, or the cap on this process."""
    caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine_bytes, *(cap for cap in caps if cap != resource.RLIM_INFINITY)])


def read_json(path: Path) -> Any:
    content = read_bytes(path)
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path} is cut off or is not JSON: {error.msg} ({place})") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply: the limit is some hundreds of levels") from None
    except ValueError as error:
        raise InputError(f"{path} is not JSON text: {error}") from None


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's name before any complaint about its content."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def write_document(path: Path, kind: str, body: dict[str, Any]) -> None:
    head = {"format": f"lowtide.{kind}", "version": VERSIONS.get(kind, 1)}
    write_text(path, json.dumps(head | body) + "\n")


def document_body(data: Any, kind: str) -> dict[str, Any]:
    """The content of a parsed document, once its format and version are known to be readable."""
    found = data.get("format") if isinstance(data, dict) else None
    if found != f"lowtide.{kind}":
        raise InputError(f"this is not a lowtide {kind} file" + (f"; its format is {found!r}" if found else ""))
    latest = VERSIONS.get(kind, 1)
    if data.get("version") not in range(1, latest + 1):
        raise InputError(
            f"format version {data.get('version')!r} is unknown; this release reads up to version {latest}. "
            "Upgrade lowtide, or make the file again"
        )
    return {key: value for key, value in data.items() if key not in ("format", "version")}


def read_document(path: Path, kind: str) -> dict[str, Any]:
    data = read_json(path)
    with naming(path):
        return document_body(data, kind)


def write_graph(path: Path, graph: Graph) -> None:
    body = to_json(replace(graph, operators=tuple(replace(each, call=None) for each in graph.operators)))
    for data, operator in zip(body["operators"], graph.operators, strict=True):
        if operator.call is not None:
            data["call"] = encode_call(operator.call)
    write_document(path, "graph", body)


def read_graph(path: Path) -> Graph:
    body = read_document(path, "graph")
    with naming(path):
        return graph_from(body)


def graph_from(body: dict[str, Any]) -> Graph:
    listed = body.get("operators")
    calls = (
        [each.pop("call", None) if isinstance(each, dict) else None for each in listed] if type(listed) is list else []
    )
    graph = from_json(Graph, body)
    if all(call is None for call in calls):
        return graph
    pairs = zip(graph.operators, calls, strict=True)
    operators = (each if call is None else replace(each, call=decode_call(each.target, call)) for each, call in pairs)
    return replace(graph, operators=tuple(operators))


def write_costs(path: Path, costs: Costs) -> None:
    write_document(path, "profile", to_json(costs))


def read_costs(path: Path, graph: Graph) -> Costs:
    body = read_document(path, "profile")
    with naming(path):
        costs = from_json(Costs, body)
        if costs.graph_digest != graph.digest or len(costs.operators) != len(graph.operators):
            raise InputError("this profile was made for another graph")
    return costs


def write_plan(path: Path, graph: Graph, costs: Costs, plan: Plan, source: dict[str, Any] | None = None) -> None:
    """Check the plan and store it. `source` records the settings that its graph was captured with."""
    check(graph, plan, costs)
    instructions = []
    for instruction in plan.instructions:
        details = to_json(instruction)
        action, index = details.pop("action"), details.pop("index")
        instructions.append({action: graph.operators[index].name if action is Action.RUN else index, **details})
    figures = to_json(replace(plan, instructions=(), solves=tuple(replace(s, elapsed_s=None) for s in plan.solves)))
    del figures["instructions"]
    origin = {"source": source, "tiling": graph.tiling and to_json(graph.tiling)}
    body = figures | {key: item for key, item in origin.items() if item} | {"steps": instructions}
    write_document(path, "plan", body)


def read_rewrites(path: Path) -> tuple[Tiling | None, Groups]:
    """How the graph of this plan was cut into tiles, and which of its updates were then merged."""
    body = read_document(path, "plan")
    with naming(path):
        tiling = None if body.get("tiling") is None else from_json(Tiling, body["tiling"], "tiling")
        return tiling, from_json(Groups, body.get("groups", []), "groups")


def read_plan(path: Path, graph: Graph) -> Plan:
    """The stored plan, not yet checked."""
    body = read_document(path, "plan")
    body = {key: item for key, item in body.items() if key not in ("source", "tiling")}
    if body.get("graph_digest", graph.digest) != graph.digest:
        raise for_another_graph(path)
    with naming(path):
        stored = body.pop("steps", None)  # the file's key for `Plan.instructions`
        if "instructions" in body:
            raise InputError("the content has the unknown key 'instructions'")
        plan = from_json(Plan, body | {"instructions": []})
        if not isinstance(stored, list):
            raise InputError('there is no list of "steps"')
        operators = {operator.name: index for index, operator in enumerate(graph.operators)}
        return replace(plan, instructions=tuple(_instruction(data, at, operators) for at, data in enumerate(stored)))


_INSTRUCTION_DETAILS = {field.name for field in fields(Instruction)} - {"action", "index"}


def _instruction(data: Any, moment: int, operators: dict[str | int, int]) -> Instruction:
    actions = [action for action in Action if isinstance(data, dict) and action in data]
    if len(actions) != 1 or not isinstance(data[actions[0]], str | int):
        raise InputError(f'steps[{moment}] must name one operator to "run", or one value to "spill" or "fetch"')
    action, index = actions[0], data[actions[0]]
    if action is Action.RUN:
        if index not in operators:
            raise PlanError(f"instruction {moment}: cannot run {index!r}, which is not in the graph")
        index = operators[index]
    details = {key: value for key, value in data.items() if key in _INSTRUCTION_DETAILS}
    return from_json(Instruction, {"action": action.value, "index": index, **details}, f"steps[{moment}]")
