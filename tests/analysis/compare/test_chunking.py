import copy

import pytest
import torch
import transformers

from lowtide.analysis.compare.chunking import NoLanguageHead, chunk_loss

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_the_chunked_loss_and_its_gradients_are_the_models_own():
    model, ids = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)), torch.randint(50, (3, 200))
    inputs, found = {"input_ids": ids, "labels": ids.masked_fill(ids < 5, -100)}, []
    chunk_loss(peer := copy.deepcopy(model), inputs)
    for each in (model, peer):
        (3 * (loss := each(**inputs)["loss"])).backward()
        found.append([loss, *(parameter.grad for parameter in each.parameters())])
    torch.testing.assert_close(*found)


def test_a_head_that_it_would_get_wrong_is_refused():
    capped = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**SIZES, num_key_value_heads=2, head_dim=8))
    with pytest.raises(NoLanguageHead, match="softcapping"):
        chunk_loss(capped, {"labels": None})
