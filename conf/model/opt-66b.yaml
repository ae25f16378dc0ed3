# @package models
opt-66b:
  transformers: opt
  head: none
  seq_len: 2048
  options:
    vocab_size: 50272
    hidden_size: 9216
    num_hidden_layers: 64
    num_attention_heads: 72
    ffn_dim: 36864
    max_position_embeddings: 2048
