"""Refuses a mistyped key or value, or an edit in conf/ that was not composed, before any long work.

It then hands each stage its own settings. It imports no torch, and does not ask for the device.
"""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lowtide.analysis.profile.tables import Filter
from lowtide.core.errors import InputError, unknown
from lowtide.report.draw import check_drawable
from lowtide.solve.ilp.backend import require_solver
from stages.cases import case_of, spec_of
from stages.common import ARTIFACTS, RESULTS, STAGES, refusing
from stages.compare import chosen_methods
from stages.hydra_plugins.lowtide_conf import CONF, compared, conf_digest, model_files
from stages.inputs import write_inputs
from stages.schema import settings, written

_HEADER = re.compile(rb"#\s*@package\s+models\b")


def validate() -> None:
    """What the types of the settings cannot say."""
    _require_composed(written())
    chosen = settings()
    for name in chosen.models:
        spec_of(name)
    files = model_files(chosen.models)
    if (chosen.model_files, chosen.compared) != (files, compared(files, chosen.compare.models)):
        raise InputError(
            "`model_files` or `compared` in params.yaml no longer matches the models and the files that define them. "
            "Choose models with `dvc exp run -S model=NAME -S 'compare.models=[NAME]'`, which works both out"
        )
    for name in chosen.compare.models:
        if name not in (valid := {*files, *(path.stem for path in (CONF / "model").glob("*.yaml"))}):
            raise unknown("model in compare.models", name, valid)
    if chosen.report.draw:
        check_drawable(Path(f"graph.{chosen.report.draw}"))
    chosen_methods()
    Filter.of(**chosen.breakdown.model_dump())
    case_of(chosen.modes[0], chosen.batch_sizes[0])
    for saving in chosen.verify.savings:
        if saving not in chosen.remat_spill.savings:
            raise unknown("saving in verify.savings", saving, map(str, chosen.remat_spill.savings))
    if chosen.solver.name is not None:
        require_solver(chosen.solver.name)
    elif chosen.solver.method == "ilp":
        raise InputError("solver.method=ilp needs a solver; choose one with solver=glpk or solver=highs")


def _require_composed(given: Mapping[str, Any]) -> None:
    try:
        digest = conf_digest()
    except ValueError as error:
        raise InputError(str(error)) from None
    if given.get("conf_digest") != digest:
        raise InputError(
            "conf/ has changed since params.yaml was composed from it, and `dvc repro` reads only params.yaml. "
            "Run `dvc exp run`, which composes it, or `python -m stages.compose` and then `dvc repro`. "
            "A queued experiment sees only files that git tracks, so `git add` any new one first"
        )
    if "model" in given:
        plain = [path.name for path in (CONF / "model").glob("*.yaml") if not _HEADER.match(path.read_bytes())]
        raise InputError(
            f"in conf/model/, {', '.join(plain) or 'a file'} must start with `# @package models`, in UTF-8 with no BOM"
        )
    if not given.get("models"):
        raise InputError("models is empty; choose with `dvc exp run -S model=NAME` or `-S suite=NAME`")


def clear_other_models() -> None:
    """The report depends on whole folders, which must be the same in every clone. DVC's cache keeps what goes."""
    kept = {ARTIFACTS / stage: settings().models for stage in (*STAGES, "times")} | {
        RESULTS / "compare": settings().compared
    }
    for parent, models in kept.items():
        for folder in parent.glob("*/"):
            if folder.name not in models:
                shutil.rmtree(folder)


if __name__ == "__main__":
    with refusing():
        validate()
        clear_other_models()
        write_inputs()
