"""A small language model, and texts of many lengths."""

import random

import peft
import torch
import transformers

VOCABULARY = 128


def llama(lora=False, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**{"vocab_size": VOCABULARY, "pad_token_id": 0, **sizes, **changes})
    return with_adapters(transformers.LlamaForCausalLM(config)) if lora else transformers.LlamaForCausalLM(config)


def with_adapters(model):
    adapters = peft.LoraConfig(r=4, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapters)


def texts(count=32):
    draw = random.Random(count)
    return [{"input_ids": draw.choices(range(3, VOCABULARY), k=draw.randint(40, 100))} for _ in range(count)]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
