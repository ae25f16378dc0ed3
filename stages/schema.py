"""The pipeline's settings as types. conf/config.yaml has their defaults, and docs/reference/settings.md their meaning.

Each setting names the stages that must rerun when it changes. A stage also reruns when an earlier stage's artifacts
do, so it need not be named for that stage's settings.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from ruamel.yaml import YAML, YAMLError

from lowtide.core.budget import parse_bytes
from lowtide.core.errors import InputError, unknown
from lowtide.formats import files

PARAMS = Path("params.yaml")
Item = TypeVar("Item")


@dataclass(frozen=True)
class Reruns:
    stages: str
    """Their names, with spaces between."""


def _without_repeats(items: list[Item]) -> list[Item]:
    if repeated := [item for at, item in enumerate(items) if item in items[:at]]:
        raise ValueError(f"it lists {repeated[0]!r} twice")
    return items


def _whole(number: Any) -> Any:
    """YAML reads 1e3 as a float."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _model_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w-]*", name):
        raise ValueError("a model's name may hold only letters, digits, - and _; give it an alias")
    return name


Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Gap = Annotated[float, Field(ge=0, lt=1)]
Saving = Annotated[float, Field(gt=0, le=1)]
Bytes = Annotated[int, BeforeValidator(lambda given: parse_bytes(given, "the size"))]
AnyOf = Annotated[list[Item], AfterValidator(_without_repeats)]
SomeOf = Annotated[AnyOf[Item], Field(min_length=1)]
Mode = Literal["train", "eval"]
_OF_A_CASE = Reruns("load compare report")


class Group(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())


class Profile(Group):
    costs: Literal["measure", "estimate"]
    threads: Annotated[Count | None, Reruns("compare")]
    warm_up: Count
    repeats: Count
    max_case_s: Positive
    max_operator_s: Positive
    max_operator_bytes: Bytes


class Solver(Group):
    method: Literal["search", "ilp"] = "search"
    name: str | None
    timeout: Positive
    seed: Annotated[Whole, Field(ge=0)]


class Reorder(Group):
    enabled: bool
    gap: Gap


class Address(Group):
    enabled: bool
    gap: Annotated[Gap, Reruns("remat_spill")]


class RematSpill(Group):
    enabled: bool
    gap: Gap
    levers: SomeOf[Literal["remat", "spill", "joint", "tiles", "offload"]]
    savings: Annotated[SomeOf[Saving], Reruns("report")]
    spill_bytes_per_s: Annotated[Positive | None, Reruns("report")]


class Verify(Group):
    enabled: bool
    savings: AnyOf[Saving]
    deepest: bool = True
    max_bytes: Bytes | None
    max_step_s: Positive
    allocator: bool | None


class Breakdown(Group):
    include: AnyOf[str]
    exclude: AnyOf[str]


class Compare(Group):
    models: AnyOf[str]
    mode: Mode
    batch_size: Count
    methods: SomeOf[str]
    budget: Any
    """As `lowtide.compare` takes it, which also checks it."""
    spill: bool
    backend: str
    dynamic: bool
    activation_memory_budget: Any
    steps: Annotated[Whole, Field(ge=2)]


class Report(Group):
    draw: Literal["dot", "svg", "png", "pdf"] | None
    trace: bool


class Settings(Group):
    models: dict[Annotated[str, AfterValidator(_model_name)], Any]
    """Each is checked as a model file is. An edit to one reruns that model alone."""
    modes: Annotated[SomeOf[Mode], Reruns("load breakdown")]
    batch_sizes: Annotated[SomeOf[Count], Reruns("load")]
    seq_len: Annotated[Count | None, _OF_A_CASE]
    optimizer: Annotated[str, _OF_A_CASE]
    dtype: Annotated[str, _OF_A_CASE]
    autocast: Annotated[str | None, _OF_A_CASE]
    clip: Annotated[bool, _OF_A_CASE]
    device: Annotated[str, _OF_A_CASE, Reruns("profile")]
    ranks: Annotated[Count, _OF_A_CASE]
    shard: Annotated[bool, _OF_A_CASE]
    link_rate: Annotated[float | None, _OF_A_CASE]
    jobs: Count | None
    profile: Annotated[Profile, Reruns("profile")]
    solver: Annotated[Solver, Reruns("reorder address remat_spill report")]
    reorder: Annotated[Reorder, Reruns("reorder")]
    address: Annotated[Address, Reruns("address")]
    remat_spill: Annotated[RematSpill, Reruns("remat_spill")]
    verify: Annotated[Verify, Reruns("verify")]
    breakdown: Annotated[Breakdown, Reruns("breakdown")]
    compare: Annotated[Compare, Reruns("compare")]
    report: Annotated[Report, Reruns("report")]
    model_files: dict[str, str]
    compared: dict[str, str]
    conf_digest: str


def keys(group: type[Group] = Settings, prefix: str = "") -> Iterator[tuple[str, list[str]]]:
    """Each group and setting by its dotted name, with the stages that it reruns."""
    for name, field in group.model_fields.items():
        yield prefix + name, [stage for each in field.metadata if type(each) is Reruns for stage in each.stages.split()]
        if isinstance(field.annotation, type) and issubclass(field.annotation, Group):
            yield from keys(field.annotation, f"{prefix}{name}.")


def unknown_setting(key: str) -> InputError:
    group = key.rpartition(".")[0]
    return unknown("setting", key, [name for name, _ in keys() if name.rpartition(".")[0] == group])


@cache
def written(path: Path = PARAMS) -> dict[str, Any]:
    """Parsed as DVC parses it: YAML 1.2, in which 1e-5 is a number."""
    try:
        found = YAML(typ="safe").load(files.read_bytes(path))
    except YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f"{path} holds no settings; make it again with `python -m stages.compose`")
    return found


@cache
def settings(path: Path = PARAMS) -> Settings:
    try:
        return Settings.model_validate(written(path))
    except ValidationError as error:
        # A mistyped key also leaves the right one missing.
        raise _refusal(min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")) from None


def _refusal(fault: Mapping[str, Any]) -> InputError:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"] if part != "[key]")[1:]
    if fault["type"] == "extra_forbidden":
        return unknown_setting(key)
    if fault["type"] == "missing":
        return InputError(f"the setting {key} is missing; conf/config.yaml has its default")
    cause = re.sub(r"^(Input|List) should", "it should", fault["msg"].removeprefix("Value error, "))
    example = f", such as [{fault['input']}]" * (fault["type"] == "list_type")
    return InputError(f"{key} is {fault['input']!r}; {cause}{example}")
