"""Composes conf/ into params.yaml as `dvc exp run` does, and runs nothing: `python -m stages.compose [OVERRIDE...]`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from lowtide.core.errors import InputError
from stages.common import PARAMS, refusing

ROOT = Path(__file__).resolve().parent.parent


def compose(output: Path, overrides: Sequence[str] = ()) -> None:
    from dvc.utils.hydra import compose_and_dump
    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException
    from yaml import YAMLError

    try:
        compose_and_dump(output, str(ROOT / "conf"), None, "config", str(ROOT / "stages"), list(overrides))
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise InputError(str(error)) from None


if __name__ == "__main__":
    with refusing():
        compose(ROOT / PARAMS, sys.argv[1:])
