# @package models
opt-1_3b:
  transformers: opt
  head: none
  seq_len: 2048
  aliases: [opt-1.3b]
  options:
    vocab_size: 50272
    hidden_size: 2048
    num_hidden_layers: 24
    num_attention_heads: 32
    ffn_dim: 8192
    max_position_embeddings: 2048
