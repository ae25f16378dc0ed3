# @package models
opt-125m:
  transformers: opt
  head: none
  seq_len: 2048
  options:
    vocab_size: 50272
    hidden_size: 768
    num_hidden_layers: 12
    num_attention_heads: 12
    ffn_dim: 3072
    max_position_embeddings: 2048
