# @package models
opt-13b:
  transformers: opt
  head: none
  seq_len: 2048
  options:
    vocab_size: 50272
    hidden_size: 5120
    num_hidden_layers: 40
    num_attention_heads: 40
    ffn_dim: 20480
    max_position_embeddings: 2048
