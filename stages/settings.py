"""Refuses a mistyped key or value, or an edit in conf/ that was not composed, before any long work.

It then hands each stage its own settings. It imports no torch, and does not ask for the device.
"""

import math
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lowtide.analysis.profile.tables import Filter
from lowtide.core.budget import parse_bytes
from lowtide.core.errors import InputError, unknown
from lowtide.report.case import LEVERS
from lowtide.report.draw import check_drawable
from lowtide.solve.ilp.backend import require_solver
from lowtide.zoo.spec import MODES
from stages.cases import case_of, spec_of
from stages.common import ARTIFACTS, RESULTS, STAGES, params, refusing
from stages.compare import chosen_methods
from stages.hydra_plugins.lowtide_conf import CONF, compared, conf_digest, model_files
from stages.inputs import write_inputs

Rule = Callable[[str, Any], object]
"""Takes a setting's name and value, and raises `InputError` if the value cannot be used."""


def _rule(holds: Callable[[Any], bool], expected: str) -> Rule:
    def rule(key: str, value: Any) -> None:
        if not holds(value):
            raise InputError(f"{key} is {value!r}; it must be {expected}")

    return rule


def _number(holds: Callable[[float], bool], expected: str) -> Rule:
    return _rule(lambda value: type(value) in (int, float) and math.isfinite(value) and holds(value), expected)


def _count(least: int) -> Rule:
    return _number(lambda value: value >= least and value == int(value), f"a whole number, at least {least}")


def _choice(*choices: str) -> Rule:
    def rule(key: str, value: Any) -> None:
        if value not in choices:
            raise unknown(key, value, choices)

    return rule


def _optional(rule: Rule) -> Rule:
    return lambda key, value: value is None or rule(key, value)


def _list(item: Rule, may_be_empty: bool = False) -> Rule:
    def rule(key: str, value: Any) -> None:
        if not isinstance(value, list):
            raise InputError(f"{key} is {value!r}; it must be a list, such as [{value}]")
        if not value and not may_be_empty:
            raise InputError(f"{key} is empty; give at least one value")
        for at, entry in enumerate(value):
            item(f"{key}[{at}]", entry)
            if entry in value[:at]:
                raise InputError(f"{key} lists {entry!r} twice")

    return rule


def _group(**rules: Rule) -> Rule:
    def rule(key: str, value: Any) -> None:
        prefix = key and f"{key}."
        if not isinstance(value, Mapping):
            raise InputError(f"{key} is {value!r}; it must hold the settings {', '.join(rules)}")
        for name in value:
            if name not in rules:
                raise unknown("setting", f"{prefix}{name}", [prefix + valid for valid in rules])
        for name, inner in rules.items():
            if name not in value:
                raise InputError(f"the setting {prefix}{name} is missing; conf/config.yaml has its default")
            inner(prefix + name, value[name])

    return rule


def _bytes(key: str, value: Any) -> None:
    parse_bytes(value, key)


def _elsewhere(key: str, value: Any) -> None:
    """For a setting that `validate` has the library check."""


def _models(key: str, value: Any) -> None:
    if not isinstance(value, Mapping) or not value:
        raise InputError(f"{key} is empty; choose with `dvc exp run -S model=NAME` or `-S suite=NAME`")
    for name in value:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
            raise InputError(f"the model name {name!r} may hold only letters, digits, - and _; give it an alias")
        spec_of(name)


_HEADER = re.compile(rb"#\s*@package\s+models\b")
_TEXT = _rule(lambda value: isinstance(value, str), "a name")
_SWITCH = _rule(lambda value: isinstance(value, bool), "true or false")
_POSITIVE = _number(lambda value: value > 0, "a number above 0")
_GAP = _number(lambda value: 0 <= value < 1, "a share from 0 up to 1, such as 0.01")
_SAVING = _number(lambda value: 0 < value <= 1, "a share above 0 and at most 1, such as 0.25")
_SETTINGS = _group(
    models=_models,
    modes=_list(_TEXT),
    batch_sizes=_list(_count(1)),
    seq_len=_optional(_count(1)),
    optimizer=_TEXT,
    dtype=_TEXT,
    autocast=_optional(_TEXT),
    device=_TEXT,
    ranks=_count(1),
    jobs=_optional(_count(1)),
    profile=_group(
        costs=_choice("measure", "estimate"),
        threads=_optional(_count(1)),
        warm_up=_count(1),
        repeats=_count(1),
        max_case_s=_POSITIVE,
        max_operator_s=_POSITIVE,
        max_operator_bytes=_bytes,
    ),
    solver=_group(name=_optional(_TEXT), timeout=_POSITIVE, seed=_count(0)),
    reorder=_group(enabled=_SWITCH, gap=_GAP),
    address=_group(enabled=_SWITCH, gap=_GAP),
    remat_spill=_group(
        enabled=_SWITCH,
        gap=_GAP,
        levers=_list(_choice(*LEVERS)),
        savings=_list(_SAVING),
        spill_bytes_per_s=_optional(_POSITIVE),
    ),
    verify=_group(
        enabled=_SWITCH,
        savings=_list(_SAVING, may_be_empty=True),
        max_bytes=_optional(_bytes),
        max_step_s=_POSITIVE,
        allocator=_optional(_SWITCH),
    ),
    breakdown=_group(include=_list(_TEXT, may_be_empty=True), exclude=_list(_TEXT, may_be_empty=True)),
    compare=_group(
        models=_list(_TEXT, may_be_empty=True),
        mode=_choice(*MODES),
        batch_size=_count(1),
        methods=_list(_TEXT),
        budget=_elsewhere,
        spill=_SWITCH,
        backend=_TEXT,
        dynamic=_SWITCH,
        activation_memory_budget=_elsewhere,
        steps=_count(2),
    ),
    report=_group(draw=_optional(_choice("dot", "svg", "png", "pdf")), trace=_SWITCH),
    model_files=_elsewhere,
    compared=_elsewhere,
    conf_digest=_TEXT,
)


def validate() -> None:
    settings = params()
    if settings.get("conf_digest") != conf_digest():
        raise InputError(
            "conf/ has changed since params.yaml was composed from it, and `dvc repro` reads only params.yaml. "
            "Run `dvc exp run`, which composes it, or `python -m stages.compose` and then `dvc repro`. "
            "A queued experiment sees only files that git tracks, so `git add` any new one first"
        )
    if "model" in settings:
        plain = [path.name for path in (CONF / "model").glob("*.yaml") if not _HEADER.match(path.read_bytes())]
        raise InputError(
            f"in conf/model/, {', '.join(plain) or 'a file'} must start with `# @package models`, in UTF-8 with no BOM"
        )
    _SETTINGS("", settings)
    files = model_files(settings["models"])
    if (settings["model_files"], settings["compared"]) != (files, compared(files, settings["compare"]["models"])):
        raise InputError(
            "`model_files` or `compared` in params.yaml no longer matches the models and the files that define them. "
            "Choose models with `dvc exp run -S model=NAME -S 'compare.models=[NAME]'`, which works both out"
        )
    for name in settings["compare"]["models"]:
        if name not in (valid := {*files, *(path.stem for path in (CONF / "model").glob("*.yaml"))}):
            raise unknown("model in compare.models", name, valid)
    if suffix := settings["report"]["draw"]:
        check_drawable(Path(f"graph.{suffix}"))
    chosen_methods()
    Filter.of(**settings["breakdown"])
    for mode in settings["modes"]:
        case_of(mode, settings["batch_sizes"][0])
    for saving in settings["verify"]["savings"]:
        if saving not in settings["remat_spill"]["savings"]:
            raise unknown("saving in verify.savings", saving, map(str, settings["remat_spill"]["savings"]))
    if settings["solver"]["name"] is not None:
        require_solver(settings["solver"]["name"])


def clear_other_models() -> None:
    """The report depends on whole folders, which must be the same in every clone. DVC's cache keeps what goes."""
    kept = {ARTIFACTS / stage: params()["models"] for stage in STAGES} | {RESULTS / "compare": params()["compared"]}
    for parent, models in kept.items():
        for folder in parent.glob("*/"):
            if folder.name not in models:
                shutil.rmtree(folder)


if __name__ == "__main__":
    with refusing():
        validate()
        clear_other_models()
        write_inputs()
