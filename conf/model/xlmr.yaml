# @package models
# The XLM-R-base encoder.
xlmr:
  transformers: xlm-roberta
  head: none
  seq_len: 256
  options:
    vocab_size: 250002
    hidden_size: 768
    num_hidden_layers: 12
    num_attention_heads: 12
    intermediate_size: 3072
    max_position_embeddings: 514
    type_vocab_size: 1
