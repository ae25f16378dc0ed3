"""What Hydra learns from conf/ before it composes it. DVC loads this file by its folder's name.

It adds the choices that follow from other files (`suite=full`, aliases of models), the digest that ties params.yaml to
conf/, each model's own file, and the valid keys to the error for a mistyped one.
DVC's own Python runs it, so it imports nothing of lowtide.
"""

import difflib
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parents[2]
CONF = ROOT / "conf"
NO_FILE = "stages/__init__.py"
"""Stands in for a library's model: DVC cannot leave a dependency out for some models only."""
OTHER_SOLVERS = ("cbc", "cplex", "gurobi", "mosek", "scip", "xpress")


def conf_digest(folder: Path = CONF) -> str:
    """Changes with any edit that could change a composition, and not with comments or layout."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.yaml")):
        text = path.read_text(encoding="utf-8")
        content = repr(_parsed(path) or text)
        digest.update(
            repr((path.relative_to(folder).as_posix(), re.findall(r"@package\s+\S+", text), content)).encode()
        )
    return f"sha256-{digest.hexdigest()[:16]}"


def _parsed(path: Path) -> Any:
    """None for a broken file, which Hydra reports if it is used."""
    try:
        return yaml.safe_load(path.read_text(encoding="utf-8"))
    except yaml.YAMLError:
        return None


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


def _name_valid_keys() -> None:
    """Hydra's advice for an unknown key is to append it, which is never right here. It has no hook for this."""
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra.errors import ConfigCompositionException
    from omegaconf import DictConfig

    apply = ConfigLoaderImpl._apply_overrides_to_config

    def checked(overrides: list[Any], cfg: DictConfig) -> None:
        for override in overrides:
            node, parts = cfg, override.key_or_group.split(".")
            for depth, part in enumerate(parts):
                if override.is_add() or override.is_force_add() or not isinstance(node, DictConfig):
                    break
                keys = [str(key) for key in node]
                if part not in keys:
                    groups = [] if depth else [path.name for path in CONF.iterdir() if path.is_dir()]
                    valid = sorted({".".join([*parts[:depth], key]) for key in keys + groups} - {"hydra"})
                    near = difflib.get_close_matches(".".join(parts[: depth + 1]), valid, n=1)
                    hint = f" Did you mean {near[0]!r}?" if near else ""
                    raise ConfigCompositionException(
                        f"unknown setting {override.key_or_group!r}.{hint} Valid choices: {', '.join(valid)}"
                    )
                node = node[part]
            apply([override], cfg)

    ConfigLoaderImpl._apply_overrides_to_config = staticmethod(checked)  # type: ignore[method-assign]


if __name__.startswith("hydra_plugins."):
    _register()
    _name_valid_keys()
