"""Config folders stand in for the hub, which the library reads in the same way."""

import json

import pytest
import transformers

from lowtide.core.errors import InputError
from lowtide.core.graph import Role
from lowtide.zoo.build import build
from lowtide.zoo.load import load
from lowtide.zoo.spec import Case, choose, find_spec

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = SMALL | {"vocab_size": 50}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
REMOTE = """import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def folder_with(tmp_path, **config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def weight_count(graph):
    return sum(storage.size_bytes for storage in graph.storages if storage.role is Role.PARAMETER) // 4


@pytest.mark.parametrize(
    ("config", "kind", "inputs"),
    [
        ({"model_type": "llama", **TEXT}, "LlamaForCausalLM", {"input_ids", "labels"}),
        ({"model_type": "bert", **TEXT}, "BertModel", {"input_ids"}),
        ({"model_type": "t5", **T5}, "T5ForConditionalGeneration", {"input_ids", "decoder_input_ids", "labels"}),
        ({"model_type": "vit", "image_size": 32, **SMALL}, "ViTModel", {"pixel_values"}),
        (
            {"model_type": "bert", "architectures": ["BertForSequenceClassification"], **TEXT},
            "BertForSequenceClassification",
            {"input_ids"},
        ),
    ],
)
def test_a_folder_gives_the_librarys_own_model_with_the_inputs_that_it_takes(tmp_path, config, kind, inputs):
    spec, case = choose(folder_with(tmp_path, **config), seq_len=8, batch_size=2)
    real = getattr(transformers, kind)(transformers.AutoConfig.from_pretrained(tmp_path))
    work = build(spec, case)
    assert (type(work.state[0]), set(work.kwargs)) == (type(real), inputs)
    assert work.step(**work.kwargs).isfinite()
    used = sum(parameter.numel() for parameter in real.parameters())
    assert weight_count(load(spec, case)) == used


def test_options_change_the_sizes_that_follow_from_them():
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1, "intermediate_size": 96}
    graph = load(find_spec("llama", sizes | {"vocab_size": 100}), Case("eval", seq_len=4))
    # Embedding and head, four attention matrices, three feed-forward ones, and three norms.
    assert weight_count(graph) == 2 * 100 * 64 + 4 * 64 * 64 + 3 * 64 * 96 + 3 * 64


def test_remote_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    marker, folder = tmp_path / "ran", tmp_path / "own"
    folder.mkdir()
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    (folder / "code.py").write_text(REMOTE.format(marker=str(marker)))
    auto_map = {"AutoConfig": "code.OwnConfig", "AutoModelForCausalLM": "code.OwnModel"}
    with pytest.raises(InputError, match="--trust-remote-code"):
        build(find_spec(folder_with(folder, model_type="own", auto_map=auto_map, **TEXT)), Case(seq_len=4))
    known = build(find_spec(folder_with(folder, model_type="llama", auto_map=auto_map, **TEXT)), Case(seq_len=4))
    assert type(known.state[0]) is transformers.LlamaForCausalLM
    assert not marker.exists()
    trusted = find_spec(folder_with(folder, model_type="own", auto_map=auto_map, **TEXT), trust_remote_code=True)
    assert type(build(trusted, Case(seq_len=4)).state[0]).__name__ == "OwnModel"
    assert marker.exists()


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"model_type": "llama", **TEXT}, {"num_hiden_layers": 2}, "Did you mean 'num_hidden_layers'"),
        ({"model_type": "llama", **TEXT}, {"num_attention_heads": 5}, "cannot build"),
        ({"model_type": "llama", "attn_implementation": "someone/kernel", **TEXT}, {}, "may fetch code"),
        ({"model_type": "lama"}, {}, "model_type 'lama'"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLm"], **TEXT}, {}, "no class 'BertForMaskedLm'"),
        ({}, {}, "model_type None"),
    ],
)
def test_a_config_that_cannot_be_used_is_refused_with_the_cause(tmp_path, config, options, cause):
    with pytest.raises(InputError, match=cause):
        load(find_spec(folder_with(tmp_path, **config), options), Case(seq_len=4))


def test_a_folder_without_a_readable_config_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"has no config\.json"):
        load(find_spec(tmp_path), Case())
    (tmp_path / "config.json").write_text('{"model_type": ')
    with pytest.raises(InputError, match="JSON"):
        load(find_spec(tmp_path), Case())


def test_a_mask_that_masks_nothing_is_dropped_at_any_batch():
    spec = find_spec("llama", TEXT | {"num_key_value_heads": 1})
    small, large = (load(spec, Case("eval", batch_size)) for batch_size in (2, 512))
    assert [each.target for each in large.operators] == [each.target for each in small.operators]
