"""A graph that is stretched from one length, against one that is recorded at the other."""

import pytest

from lowtide.core.costs import estimate
from lowtide.core.simulate import eager_peak_bytes
from lowtide.rewrite.stretch import Stretch
from lowtide.zoo.load import load
from lowtide.zoo.spec import choose

MODELS = {
    "llama": {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2},
    "gpt2": {"n_embd": 64, "n_head": 2, "n_layer": 2},
    "bert": {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2},
}


@pytest.mark.parametrize("length", [23, 32, 64])  # the last two are also sizes of the models
@pytest.mark.parametrize("name", MODELS)
def test_eagers_peak_at_eight_times_the_length_is_foreseen(name, length):
    def graph(seq_len):
        return load(*choose(name, batch_size=4, seq_len=seq_len, options=MODELS[name] | {"vocab_size": 300}))

    stretched, real = Stretch(graph(length), 4, length).by(8), graph(8 * length)
    found, expected = (eager_peak_bytes(each, estimate(each)) for each in (stretched, real))
    assert found == pytest.approx(expected, rel=0.05)
