"""What Hydra learns from conf/ before it composes it. DVC loads this file by its folder's name.

It adds the choices that follow from other files (`suite=full`, aliases of models), the digest that ties params.yaml to
conf/, and each model's own file. DVC's own Python runs it, so it cannot import lowtide.
"""

import hashlib
import os
import re
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CONF = ROOT / "conf"
NO_FILE = "stages/__init__.py"
"""Stands in for a library's model: DVC cannot leave a dependency out for some models only."""
_SMALL_YAML = runpy.run_path(str(ROOT / "src/lowtide/formats/small_yaml.py"))
OTHER_SOLVERS = ("cbc", "cplex", "gurobi", "mosek", "scip", "xpress")


def conf_digest(folder: Path = CONF) -> str:
    """Changes with any edit that could change a composition, and not with comments or layout."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.yaml")):
        content, text = repr(_parsed(path)), path.read_text(encoding="utf-8", errors="replace")
        digest.update(
            repr((path.relative_to(folder).as_posix(), re.findall(r"@package\s+\S+", text), content)).encode()
        )
    return f"sha256-{digest.hexdigest()[:16]}"


def _parsed(path: Path) -> Any:
    """Hydra's own reader has no limits, so every file passes these first."""
    with path.open("rb") as file:
        content = file.read(_SMALL_YAML["MAX_BYTES"] + 1)
    try:
        return _SMALL_YAML["parse"](content)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _aliases(path: Path) -> list[str]:
    content = _parsed(path)
    spec = content.get(path.stem) if isinstance(content, dict) else None
    aliases = spec.get("aliases") if isinstance(spec, dict) else None
    return [str(alias) for alias in aliases] if isinstance(aliases, list) else []


def model_file(spec: Any) -> str:
    """The user's own file that defines a model: a factory's module, or a folder's config.json. Nothing is imported."""
    given = spec if isinstance(spec, Mapping) else {}
    module = str(given.get("factory", "")).partition(":")[0]
    candidates = [ROOT / str(given["transformers"]) / "config.json"] if "transformers" in given else []
    if module and all(part.isidentifier() for part in module.split(".")):
        elsewhere = [Path(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        for folder in (ROOT, ROOT / "src", *elsewhere):
            stem = folder.joinpath(*module.split(".")).absolute()
            candidates += [stem / "__init__.py", stem.with_suffix(".py")]
    found = next((path for path in candidates if path.is_file()), ROOT / NO_FILE)
    return (found.relative_to(ROOT) if found.is_relative_to(ROOT) else found).as_posix()


def model_files(models: Mapping[str, Any]) -> dict[str, str]:
    return {name: model_file(spec) for name, spec in models.items()}


def compared(files: Mapping[str, str], names: Any) -> dict[str, str]:
    listed = names if isinstance(names, Sequence) and not isinstance(names, str) else ()
    return {name: path for name, path in files.items() if name in listed}


def _register() -> None:
    from hydra.core.config_store import ConfigStore
    from omegaconf import OmegaConf

    store = ConfigStore.instance()
    conf_digest()  # it refuses a file that is past the limits
    # Hydra's advice for an unknown key is to append it. In an open group the key passes, and is refused by name later.
    groups = OmegaConf.create({key: {} for key, item in _parsed(CONF / "config.yaml").items() if type(item) is dict})
    for key in groups:
        OmegaConf.set_struct(groups[key], False)
    store.store(name="open_groups", node=groups, package="_global_")
    files = sorted((CONF / "model").glob("*.yaml"))
    every_model = {"defaults": [{"override /model": [path.stem for path in files]}]}
    store.store(group="suite", name="full", node=every_model, package="_global_")
    for path in files:
        for alias in _aliases(path):
            store.store(group="model", name=alias, node={"defaults": [path.stem]}, package="models")
    for name in OTHER_SOLVERS:
        store.store(group="solver", name=name, node={"name": name})
    OmegaConf.register_new_resolver("conf_digest", lambda: conf_digest(), replace=True)
    OmegaConf.register_new_resolver("model_files", lambda models: OmegaConf.create(model_files(models)), replace=True)
    OmegaConf.register_new_resolver("compared", lambda *given: OmegaConf.create(compared(*given)), replace=True)


if __name__.startswith("hydra_plugins."):
    _register()
