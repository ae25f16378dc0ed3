# @package models
opt-30b:
  transformers: opt
  head: none
  seq_len: 2048
  options:
    vocab_size: 50272
    hidden_size: 7168
    num_hidden_layers: 48
    num_attention_heads: 56
    ffn_dim: 28672
    max_position_embeddings: 2048
