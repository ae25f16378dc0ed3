"""Builds a Hugging Face model and its inputs from an architecture's name, a hub id or a config folder.

At most config.json is downloaded, and no weights are read. Code that a model brings runs only if it is trusted.
"""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from lowtide.core.errors import InputError, unknown
from lowtide.core.extras import require
from lowtide.zoo.spec import Case, ModelSpec

USUAL_SEQ_LEN = 512
_AUTO_CLASSES = {
    "seq2seq_lm": "AutoModelForSeq2SeqLM",
    "masked_lm": "AutoModelForMaskedLM",
    "causal_lm": "AutoModelForCausalLM",
    "none": "AutoModel",
}
_LANGUAGE_HEADS = ("ForCausalLM", "ForMaskedLM", "LMHeadModel", "ForConditionalGeneration")
_KERNEL_CHOICES = ("attn_implementation", "experts_implementation")
_LOCAL_KERNELS = (None, "eager", "sdpa", "batched_mm", "grouped_mm")
_TRUST = "If you trust it, pass --trust-remote-code, or set `trust_remote_code: true` in the model's file"


def make(spec: ModelSpec, batch_size: int, seq_len: int | None, dtype: torch.dtype) -> tuple[nn.Module, dict[str, Any]]:
    config = _config(spec)
    if not spec.trust_remote_code:
        _refuse_remote_kernels(spec, config)
    model = _model(spec, config, dtype)
    if getattr(model, "loss_type", "") is None and not config.is_encoder_decoder:
        model.loss_type = "ForCausalLM"  # the default, which the library warns about when it has to assume it
    return model, _inputs(spec, model, batch_size, seq_len)


def longest_sequence(spec: ModelSpec) -> int | None:
    return _positions(_config(spec))


def sequence_length(spec: ModelSpec, case: Case) -> int | None:
    """What a batch of this case has. None for a model that takes no sequences."""
    if not spec.transformers:
        return case.seq_len or spec.seq_len
    has_text = hasattr((config := _config(spec)).get_text_config(decoder=True), "vocab_size")
    return case.seq_len or spec.seq_len or (_usual_length(config) if has_text else None)


def _usual_length(config: Any) -> int:
    return min(USUAL_SEQ_LEN, _positions(config) or USUAL_SEQ_LEN)


def _positions(config: Any) -> int | None:
    text = config.get_text_config(decoder=True)
    longest = getattr(text, "max_position_embeddings", None) or getattr(config, "max_target_positions", None) or 0
    return longest if longest > 0 else None


def _config(spec: ModelSpec) -> Any:
    library, source = require("transformers"), str(spec.transformers)
    if source in library.CONFIG_MAPPING:
        kind, stored = library.CONFIG_MAPPING[source], {}
    else:
        stored = _stored_config(source)
        if stored.get("auto_map") and spec.trust_remote_code:
            kind = type(library.AutoConfig.from_pretrained(source, trust_remote_code=True))
        elif stored.get("model_type") in library.CONFIG_MAPPING:
            kind = library.CONFIG_MAPPING[stored["model_type"]]
        elif stored.get("auto_map"):
            raise InputError(f"{spec.name} needs code of its own, which was not run. {_TRUST}")
        else:
            raise InputError(
                f"the config of {spec.name} has the model_type {stored.get('model_type')!r}, which transformers "
                f"{library.__version__} does not know"
            )
        stored["name_or_path"] = source
    valid = {*kind.from_dict(dict(stored)).to_dict(), *kind.attribute_map, *_KERNEL_CHOICES, "use_cache"}
    for key in spec.options.keys() - valid:
        raise unknown(f"option of {spec.name}:", key, (name for name in valid if not name.startswith("_")))
    # Built anew, so that sizes which follow from others follow the options too.
    options = {kind.attribute_map.get(key, key): value for key, value in spec.options.items()}
    return kind(**stored | {"use_cache": False} | options)


def _stored_config(source: str) -> dict[str, Any]:
    if Path(source).is_dir() and not Path(source, "config.json").is_file():
        raise InputError(f"the folder {source} has no config.json")
    try:
        stored, _ = require("transformers").PretrainedConfig.get_config_dict(source)
    except (OSError, ValueError, TypeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"{source!r} is not a known model or architecture, and no Hugging Face config can be read from it: {cause}"
        ) from None
    return stored


def _refuse_remote_kernels(spec: ModelSpec, config: Any) -> None:
    """A config can name a hub repository as its attention, and the library would fetch and run it."""
    for choice in _KERNEL_CHOICES:
        if (name := getattr(config, f"_{choice}", None)) not in _LOCAL_KERNELS:
            raise InputError(f"the {choice} {name!r} of {spec.name} may fetch code. Choose eager or sdpa. {_TRUST}")
    for part in config.sub_configs:
        if inner := getattr(config, part, None):
            _refuse_remote_kernels(spec, inner)


def _model(spec: ModelSpec, config: Any, dtype: torch.dtype) -> Any:
    """`auto` is the class that the config names, or else a decoder with its language head and an encoder with none."""
    library, head = require("transformers"), spec.head
    if head == "auto":
        own = getattr(config, "auto_map", {}) if spec.trust_remote_code else {}
        named = getattr(library, next(iter(config.architectures or ()), ""), None)
        if heads := [name for name, auto in _AUTO_CLASSES.items() if auto in own]:
            head = heads[0]
        elif named is not None and hasattr(named, "_from_config"):
            return named._from_config(config, dtype=dtype)
        elif config.architectures:
            raise InputError(
                f"transformers has no class {config.architectures[0]!r}, which {spec.name} names under "
                f"`architectures`. Correct that, or choose a `head` in a model's file. It may be its own code. {_TRUST}"
            )
        elif type(config) in library.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            head = "seq2seq_lm"
        else:
            encoder = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder
            head = "causal_lm" if type(config) in library.MODEL_FOR_CAUSAL_LM_MAPPING and not encoder else "none"
    auto = getattr(library, _AUTO_CLASSES[head])
    return auto.from_config(config, dtype=dtype, trust_remote_code=spec.trust_remote_code)


def _inputs(spec: ModelSpec, model: Any, batch_size: int, seq_len: int | None) -> dict[str, Any]:
    config, main = model.config, model.main_input_name
    inputs = {} if main == "input_ids" else {main: _features(spec, config, main, batch_size, seq_len)}
    names = ["input_ids"] * (not inputs) + ["decoder_input_ids"] * config.is_encoder_decoder
    if not names:
        return inputs
    text = config.get_text_config(decoder=True)
    longest = _positions(config)
    seq_len = seq_len or _usual_length(config)
    if longest and longest < seq_len:
        raise InputError(f"{spec.name} has {longest} positions, too few for a sequence length of {seq_len}")
    has_loss = spec.head not in ("auto", "none") or type(model).__name__.endswith(_LANGUAGE_HEADS)
    return inputs | dict.fromkeys(names + ["labels"] * has_loss, torch.randint(text.vocab_size, (batch_size, seq_len)))


def _features(spec: ModelSpec, config: Any, name: str, batch_size: int, seq_len: int | None) -> torch.Tensor:
    if spec.inputs:
        return torch.randn(spec.shapes(batch_size, seq_len)[0])
    if name == "pixel_values":
        side = getattr(config, "image_size", None) or 224
        height, width = (side, side) if isinstance(side, int) else side
        return torch.randn(batch_size, getattr(config, "num_channels", 3), height, width)
    if name == "input_features" and hasattr(config, "max_source_positions"):  # two frames make one position
        return torch.randn(batch_size, config.num_mel_bins, 2 * config.max_source_positions)
    raise InputError(f"{spec.name} takes `{name}`; give its shape under `inputs` in a model's file, or use a factory")
