"""Composes conf/ into params.yaml as `dvc exp run` does, and runs nothing: `python -m stages.compose [OVERRIDE...]`."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from lowtide.core.errors import InputError, unknown
from lowtide.formats.files import write_bytes
from stages.common import refusing
from stages.schema import PARAMS, keys, settings, written

ROOT = Path(__file__).resolve().parent.parent


def compose(output: Path, overrides: Sequence[str] = ()) -> None:
    from dvc.utils.hydra import compose_and_dump
    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException
    from yaml import YAMLError

    known = {key.partition(".")[0] for key, _ in keys()} | {path.name for path in (ROOT / "conf").iterdir()}
    for key in (override.partition("=")[0].lstrip("+~").partition(".")[0] for override in overrides):
        if key not in known:
            raise unknown("setting", key, known - {"config.yaml"})
    try:
        with tempfile.TemporaryDirectory() as folder:  # a refusal leaves the old file
            fresh = Path(folder, PARAMS)
            compose_and_dump(fresh, str(ROOT / "conf"), None, "config", str(ROOT / "stages"), list(overrides))
            if "model" not in written(fresh):  # for which the first stage has a better message
                settings(fresh)
            write_bytes(output, fresh.read_bytes())
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        raise InputError(str(error)) from None


if __name__ == "__main__":
    with refusing():
        compose(ROOT / PARAMS, sys.argv[1:])
