import pytest

from lowtide.report.published import published

ALEXNET = {"model": "alexnet", "mode": "train", "batch_size": 32}


def test_the_figure_agrees_with_the_peaks_in_models_readme():
    usual = {"optimizer": "sgd", "dtype": "float32", "autocast": None, "ranks": 1, "seq_len": 64}
    assert published(ALEXNET | usual)["saving"] == pytest.approx(1 - 0.4783 / 0.5618, abs=0.005)


@pytest.mark.parametrize(
    "change",
    [
        {"model": "gpt2"},
        {"mode": "eval"},
        {"batch_size": 2},
        {"optimizer": "adamw"},
        {"dtype": "bfloat16"},
        {"autocast": "bfloat16"},
        {"ranks": 2},
        {"options": "num_classes=10"},
        {"model": "bert", "seq_len": 64},
    ],
)
def test_other_settings_get_no_figure(change):
    assert published(ALEXNET | change) is None
