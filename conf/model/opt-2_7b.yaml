# @package models
opt-2_7b:
  transformers: opt
  head: none
  seq_len: 2048
  aliases: [opt-2.7b]
  options:
    vocab_size: 50272
    hidden_size: 2560
    num_hidden_layers: 32
    num_attention_heads: 32
    ffn_dim: 10240
    max_position_embeddings: 2048
