# @package models
opt-350m:
  transformers: opt
  head: none
  seq_len: 2048
  options:
    vocab_size: 50272
    hidden_size: 1024
    num_hidden_layers: 24
    num_attention_heads: 16
    ffn_dim: 4096
    max_position_embeddings: 2048
    word_embed_proj_dim: 512
    do_layer_norm_before: false
