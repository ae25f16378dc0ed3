import pytest

from lowtide.core.errors import InputError
from lowtide.zoo.spec import _specs_in, find_spec


def test_an_exponent_in_a_models_file_is_a_number(tmp_path):
    (tmp_path / "m.yaml").write_text("m: {transformers: llama, options: {rms_norm_eps: 1e-5, tag: 1e5x}}")
    assert _specs_in(tmp_path / "m.yaml")[0].options == {"rms_norm_eps": 0.00001, "tag": "1e5x"}


@pytest.mark.parametrize("text", ["m:\n\ttorchvision: vgg11", "- m", "m: {torchvison: vgg11}"])
def test_a_broken_models_file_is_named(tmp_path, text):
    (tmp_path / "m.yaml").write_text(text)
    with pytest.raises(InputError, match=r"m\.yaml"):
        _specs_in(tmp_path / "m.yaml")


def test_a_config_file_stands_for_its_folder_and_a_missing_folder_is_not_sought_on_the_hub(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert find_spec(tmp_path / "config.json").transformers == str(tmp_path)
    with pytest.raises(InputError, match="there is no folder"):
        find_spec(tmp_path / "absent")
