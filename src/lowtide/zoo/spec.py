"""What to build and how to run it, as checked data. Imports no torch, so a mistake is refused at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from lowtide.core.errors import InputError, unknown

MODES = ("train", "eval")
DTYPES = ("float32", "bfloat16", "float16", "float64")
AUTOCASTS = ("bfloat16", "float16")
DEVICES = ("cpu",)
HEADS = ("none", "causal_lm", "masked_lm", "seq2seq_lm")
OPTIMIZERS: dict[str, tuple[str, dict[str, float]]] = {
    "sgd": ("SGD", {"lr": 0.1}),
    "momentum": ("SGD", {"lr": 0.1, "momentum": 0.9}),
    "adam": ("Adam", {}),
    "adamw": ("AdamW", {}),
    "adafactor": ("Adafactor", {}),
    "rmsprop": ("RMSprop", {}),
}


@dataclass(frozen=True)
class Case:
    mode: str = "train"
    batch_size: int = 1
    seq_len: int | None = None
    optimizer: str = "sgd"
    dtype: str = "float32"
    autocast: str | None = None
    device: str = "cpu"

    def __post_init__(self) -> None:
        choices = {"mode": MODES, "optimizer": tuple(OPTIMIZERS), "dtype": DTYPES, "device": DEVICES}
        for name, valid in (choices | ({} if self.autocast is None else {"autocast": AUTOCASTS})).items():
            if getattr(self, name) not in valid:
                raise unknown(name, getattr(self, name), valid)
        _require_count("the batch size", self.batch_size)
        if self.seq_len is not None:
            _require_count("the sequence length", self.seq_len)


@dataclass(frozen=True)
class ModelSpec:
    """Exactly one of `torchvision`, `transformers` and `factory` is set. docs/models.md describes each key."""

    name: str
    torchvision: str | None = None
    transformers: str | None = None
    factory: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    head: str = "none"
    inputs: tuple[tuple[int | str, ...], ...] = (("batch", 3, 224, 224),)
    seq_len: int | None = None
    min_train_batch: int = 1
    aliases: tuple[str, ...] = ()


def parse_spec(name: str, given: Any) -> ModelSpec:
    where = f"model {name!r}"
    keys = {each.name for each in fields(ModelSpec)} - {"name"}
    if not isinstance(given, Mapping):
        raise InputError(f"{where} must be a mapping with some of these keys: {', '.join(sorted(keys))}")
    for key in given.keys() - keys:
        raise unknown(f"key of {where}:", key, keys)
    sources = [given[key] for key in ("torchvision", "transformers", "factory") if key in given]
    if len(sources) != 1 or not isinstance(sources[0], str):
        raise InputError(f"{where} must give one name under exactly one of `torchvision`, `transformers`, `factory`")
    if given.get("head", "none") not in HEADS:
        raise unknown(f"head of {where}:", given["head"], HEADS)
    if not isinstance(given.get("options", {}), Mapping) or not isinstance(given.get("aliases", []), list | tuple):
        raise InputError(f"{where}: `options` must be a mapping, and `aliases` a list")
    for key in ("seq_len", "min_train_batch"):
        _require_count(f"`{key}` of {where}", given.get(key, 1))
    shapes = given.get("inputs", ModelSpec.inputs)
    if not isinstance(shapes, list | tuple) or not all(isinstance(shape, list | tuple) for shape in shapes):
        raise InputError(f"`inputs` of {where} must be a list of shapes, such as [[batch, 3, 224, 224]]")
    for size in (size for shape in shapes for size in shape if size not in ("batch", "seq")):
        _require_count(f"a size in `inputs` of {where} (`batch`, `seq` or a number)", size)
    if "seq_len" not in given and ("transformers" in given or any("seq" in shape for shape in shapes)):
        raise InputError(f"{where} needs `seq_len`, its usual sequence length")
    lists = {"inputs": tuple(map(tuple, shapes)), "aliases": tuple(given.get("aliases", ()))}
    return ModelSpec(name, **{**given, **lists})


def known_specs() -> dict[str, ModelSpec]:
    """The models that come with lowtide: those in the wheel, or those in conf/model/ beside the source."""
    packaged = Path(__file__).with_name("configs")
    folder = packaged if packaged.is_dir() else Path(__file__).parents[3] / "conf" / "model"
    entries = (entry for path in sorted(folder.glob("*.yaml")) for entry in yaml.safe_load(path.read_bytes()).items())
    return {name: parse_spec(name, given) for name, given in entries}


def find_spec(source: str) -> ModelSpec:
    """A known model's name or alias, or `package.module:factory`."""
    if ":" in source:
        return ModelSpec(source, factory=source)
    names = {name: spec for spec in known_specs().values() for name in (spec.name, *spec.aliases)}
    if source not in names:
        raise unknown("model", source, names)
    return names[source]


def _require_count(what: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise InputError(f"{what} is {value!r}; it must be a whole number above zero")
