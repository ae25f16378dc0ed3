"""Calls as plain JSON, and back. docs/reference/formats.md describes the JSON."""

import math
from typing import Any

from lowtide.core.errors import InputError
from lowtide.core.graph import COLLECTIVE, Call
from lowtide.ir.calls import (
    READ,
    RELEASE,
    UPDATE,
    CollectiveCall,
    Constant,
    Extent,
    KernelCall,
    Layout,
    Member,
    Named,
    Number,
    PythonCall,
    UpdateCall,
    View,
)

Json = Any


def encode_call(call: Call) -> dict[str, Json]:
    match call:
        case KernelCall():
            given = {"args": encode(call.args), "kwargs": _by_name(call.kwargs), "results": encode(call.results)}
            rare = {"grad": call.grad, "first_run_only": encode(call.first_run_only)}
            return given | _present(rare | {"switches": _by_name(call.switches), "autocast": _by_name(call.autocast)})
        case UpdateCall():
            members = [
                [encode(parameter), _by_name(options), *([encode(gradient), number] if gradient else [])]
                for parameter, options, gradient, number in call.members
            ]
            given = {"optimizer": call.optimizer, "args": members, "kwargs": {"separable": call.separable}}
            rare = {"tensors": _by_name(call.tensors), "switches": _by_name(call.switches), "rows": call.rows}
            return given | _present(rare)
        case CollectiveCall():
            return {"args": [encode(call.tensor)], "kwargs": {"ranks": call.ranks}, "results": []}
        case PythonCall():
            return {"args": encode(call.operands)}
    raise TypeError(f"{type(call).__name__} has no encoding")


def decode_call(target: str, data: Json) -> Call:
    try:
        switches = _named(data.get("switches", {}))
        if target == UPDATE:
            members = (Member(decode(view), _named(options), *decode(rest)) for view, options, *rest in data["args"])
            tensors = _named(data.get("tensors", {}))
            rest = data["kwargs"]["separable"], switches, data.get("rows", 0)
            return UpdateCall(data["optimizer"], tuple(members), tensors, *rest)
        if target.startswith(COLLECTIVE):
            return CollectiveCall(decode(data["args"][0]), data["kwargs"]["ranks"])
        if target in (READ, RELEASE):
            return PythonCall(decode(data["args"]))
        rare = data.get("grad", False), decode(data.get("first_run_only", [])), switches
        given = decode(data["args"]), _named(data["kwargs"]), decode(data["results"])
        return KernelCall(*given, *rare, autocast=_named(data.get("autocast", {})))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"the call of {target or 'an operator'} is damaged ({error!r:.60})") from None


def encode(item: Any) -> Json:
    if isinstance(item, View):
        shape, stride, offset, dtype, device, conj, neg = item.layout
        view = {"value": item.value, "view": [list(shape), list(stride), offset, dtype, device]}
        return view | _present({"conj": conj, "neg": neg})
    if isinstance(item, tuple):
        return [encode(part) for part in item]
    if isinstance(item, Constant):
        return {item.kind: item.name}
    if isinstance(item, Extent):
        return encode(item.value)
    if isinstance(item, Number):
        return {"number": encode(item.value), "slot": item.slot if isinstance(item.slot, int) else -1}
    if isinstance(item, complex):
        return {"complex": repr(item)}
    return {"float": repr(item)} if isinstance(item, float) and not math.isfinite(item) else item


def decode(data: Json) -> Any:
    if isinstance(data, list):
        return tuple(map(decode, data))
    if not isinstance(data, dict):
        return data
    if "view" in data:
        shape, stride, offset, dtype, device = data["view"]
        layout = Layout(tuple(shape), tuple(stride), offset, dtype, device, "conj" in data, "neg" in data)
        return View(data["value"], layout)
    if "number" in data:
        return Number(decode(data["number"]), data["slot"])
    ((kind, content),) = data.items()
    if kind in ("torch", "device", "generator"):
        return Constant(kind, content)
    return {"complex": complex, "float": float}[kind](content)


def _by_name(pairs: Named) -> dict[str, Json]:
    return {name: encode(item) for name, item in pairs}


def _named(data: dict[str, Json]) -> Named:
    return tuple((name, decode(item)) for name, item in data.items())


def _present(optional: dict[str, Json]) -> dict[str, Json]:
    return {name: item for name, item in optional.items() if item}
