"""What to build and how to run it, as checked data. A known model needs no torch, so a mistake is refused at once."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from importlib import import_module
from importlib.util import find_spec as find_module
from os import PathLike
from pathlib import Path
from typing import Any

from lowtide.core.errors import InputError, unknown
from lowtide.formats import small_yaml
from lowtide.formats.files import naming, read_bytes

MODES = ("train", "eval")
DTYPES = ("float32", "bfloat16", "float16", "float64")
AUTOCASTS = ("bfloat16", "float16")
DEVICES = ("cpu", "cuda")
HEADS = ("auto", "none", "causal_lm", "masked_lm", "seq2seq_lm")
OPTIMIZERS: dict[str, tuple[str, dict[str, float]]] = {
    "sgd": ("SGD", {"lr": 0.1}),
    "momentum": ("SGD", {"lr": 0.1, "momentum": 0.9}),
    "adam": ("Adam", {}),
    "adamw": ("AdamW", {}),
    "adafactor": ("Adafactor", {}),
    "rmsprop": ("RMSprop", {}),
}
_MODEL_SETTINGS = ("options", "trust_remote_code")


@dataclass(frozen=True)
class Case:
    mode: str = "train"
    batch_size: int = 1
    seq_len: int | None = None
    optimizer: str = "sgd"
    dtype: str = "float32"
    autocast: str | None = None
    device: str = "cpu"
    ranks: int = 1
    lora: int | None = None
    clip: bool = False
    shard: bool = False
    link_rate: float | None = None
    """In GB/s."""

    def __post_init__(self) -> None:
        choices = {"mode": MODES, "optimizer": tuple(OPTIMIZERS), "dtype": DTYPES, "device": DEVICES}
        for name, valid in (choices | ({} if self.autocast is None else {"autocast": AUTOCASTS})).items():
            if getattr(self, name) not in valid:
                raise unknown(name, getattr(self, name), valid)
        _require_count("the batch size", self.batch_size)
        _require_count("the number of ranks", self.ranks)
        for name in ("clip", "shard"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} is {getattr(self, name)!r}; it must be true or false")
        if self.ranks == 1 and (self.shard or self.link_rate is not None):
            raise InputError(f"{'sharding' if self.shard else 'a link rate'} needs two ranks or more. Set their number")
        if self.link_rate is not None and not (type(self.link_rate) in (int, float) and 0 < self.link_rate < math.inf):
            raise InputError(f"the link rate is {self.link_rate!r}; it must be a positive number of GB/s")
        if self.lora is not None:
            _require_count("the rank of the adapters", self.lora)
        if self.seq_len is not None:
            _require_count("the sequence length", self.seq_len)


@dataclass(frozen=True)
class ModelSpec:
    """Exactly one of `torchvision`, `transformers` and `factory` is set. See docs/reference/models.md."""

    name: str
    torchvision: str | None = None
    transformers: str | None = None
    factory: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    head: str = "auto"
    trust_remote_code: bool = False
    inputs: tuple[tuple[int | str, ...], ...] = ()
    seq_len: int | None = None
    min_train_batch: int = 1
    aliases: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()

    def batch_size(self, case: Case) -> int:
        return max(case.batch_size, self.min_train_batch if case.mode == "train" else 1)

    def shapes(self, batch_size: int, seq_len: int | None) -> list[list[Any]]:
        """Of the floating-point inputs; by default one image."""
        sizes: dict[int | str, int | None] = {"batch": batch_size, "seq": seq_len}
        return [[sizes.get(size, size) for size in shape] for shape in self.inputs or [("batch", 3, 224, 224)]]

    @property
    def missing(self) -> list[str]:
        """The modules that it requires, and that are not installed."""
        return [name for name in self.requires if find_module(name.partition(".")[0]) is None]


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
    if given.get("head", "auto") not in HEADS:
        raise unknown(f"head of {where}:", given["head"], HEADS)
    for key in ("head", "trust_remote_code"):
        if key in given and "transformers" not in given:
            raise InputError(f"`{key}` of {where} applies only to a `transformers` model")
    if not isinstance(given.get("trust_remote_code", False), bool):
        raise InputError(f"`trust_remote_code` of {where} must be true or false")
    if not isinstance(given.get("options", {}), Mapping):
        raise InputError(f"`options` of {where} must be a mapping")
    names = {key: given.get(key, ()) for key in ("aliases", "requires")}
    for key, listed in names.items():
        if not isinstance(listed, list | tuple) or not all(isinstance(each, str) for each in listed):
            raise InputError(f"`{key}` of {where} must be a list of names")
    for key in ("seq_len", "min_train_batch"):
        _require_count(f"`{key}` of {where}", given.get(key, 1))
    shapes = given.get("inputs", ModelSpec.inputs)
    if not isinstance(shapes, list | tuple) or not all(isinstance(shape, list | tuple) for shape in shapes):
        raise InputError(f"`inputs` of {where} must be a list of shapes, such as [[batch, 3, 224, 224]]")
    for size in (size for shape in shapes for size in shape if size not in ("batch", "seq")):
        _require_count(f"a size in `inputs` of {where} (`batch`, `seq` or a number)", size)
    if "seq_len" not in given and any("seq" in shape for shape in shapes):
        raise InputError(f"{where} needs `seq_len`, its usual sequence length")
    lists = {"inputs": tuple(map(tuple, shapes)), **{key: tuple(listed) for key, listed in names.items()}}
    return ModelSpec(name, **{**given, **lists})


def known_specs() -> dict[str, ModelSpec]:
    """The models that come with lowtide: those in the wheel, or those in conf/model/ beside the source."""
    packaged = Path(__file__).with_name("configs")
    folder = packaged if packaged.is_dir() else Path(__file__).parents[3] / "conf" / "model"
    return {spec.name: spec for path in sorted(folder.glob("*.yaml")) for spec in _specs_in(path)}


def _specs_in(path: Path) -> list[ModelSpec]:
    content = read_bytes(path, small_yaml.MAX_BYTES)
    with naming(path):
        try:
            entries = small_yaml.parse(content) or {}
        except ValueError as error:
            raise InputError(str(error)) from None
        if not isinstance(entries, Mapping):
            raise InputError("this must be a model's name, with its keys under it")
        return [parse_spec(str(name), given) for name, given in entries.items()]


def choose(source: str | PathLike[str], **settings: Any) -> tuple[ModelSpec, Case]:
    """A model and its case. The settings are `Case`'s fields and `find_spec`'s keywords."""
    of_model = {key: settings.pop(key) for key in _MODEL_SETTINGS if key in settings}
    valid = {each.name for each in fields(Case)}
    for key in settings.keys() - valid:
        raise unknown("setting", key, [*valid, *_MODEL_SETTINGS])
    if isinstance(settings.get("optimizer"), str):
        settings["optimizer"] = settings["optimizer"].lower()
    if isinstance(settings.get("autocast"), bool):
        settings["autocast"] = AUTOCASTS[0] if settings["autocast"] else None
    case = Case(**settings)
    return find_spec(source, **of_model), case


def find_spec(
    source: str | PathLike[str], options: Mapping[str, Any] | None = None, trust_remote_code: bool = False
) -> ModelSpec:
    """`source` is a config folder, a known name, `package.module:factory`, a torchvision name or a Hugging Face id."""
    if not isinstance(source, str | PathLike) or not str(source).strip():
        raise InputError(
            f"the source is {source!r}; it must be text: a model's name, a folder or package.module:factory"
        )
    if not isinstance(options or {}, Mapping) or not isinstance(trust_remote_code, bool):
        raise InputError("`options` must be a mapping, and `trust_remote_code` true or false")
    spec = _named(str(source))
    trusted = trust_remote_code or spec.trust_remote_code
    return replace(spec, options={**spec.options, **(options or {})}, trust_remote_code=trusted)


def _named(source: str) -> ModelSpec:
    names = {name: spec for spec in known_specs().values() for name in (spec.name, *spec.aliases)}
    path = Path(source).parent if Path(source).name == "config.json" else Path(source)
    if source in names:
        return names[source]
    if (path / "config.json").is_file():
        return ModelSpec(source, transformers=str(path.absolute()))
    if ":" in source:
        return ModelSpec(source, factory=source)
    if path.is_file():
        raise InputError(f"{source} is a file; name a model, a folder with a config.json, or package.module:factory")
    if source.startswith((".", "/", "~")) and not path.is_dir():
        raise InputError(f"there is no folder {path}")
    if "/" not in source:
        if find_module("torchvision") and source in import_module("torchvision.models").list_models():
            return ModelSpec(source, torchvision=source)
        if difflib.get_close_matches(source.lower(), names, cutoff=0.75):  # a slip, which no hub should be asked about
            raise unknown("model", source, names)
    return ModelSpec(source, transformers=source)


def _require_count(what: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise InputError(f"{what} is {value!r}; it must be a whole number above zero")
