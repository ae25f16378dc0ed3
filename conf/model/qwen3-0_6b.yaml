# @package models
qwen3-0_6b:
  aliases: [qwen3-0.6b, Qwen3-0.6B]
  transformers: qwen3
  head: causal_lm
  seq_len: 2048
  options:
    vocab_size: 151936
    hidden_size: 1024
    num_hidden_layers: 28
    num_attention_heads: 16
    num_key_value_heads: 8
    head_dim: 128
    intermediate_size: 3072
    max_position_embeddings: 40960
    tie_word_embeddings: true
