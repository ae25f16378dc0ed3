# @package models
gpt2:
  transformers: gpt2
  head: causal_lm
  seq_len: 1024
  options: {vocab_size: 50257, n_positions: 1024, n_embd: 768, n_layer: 12, n_head: 12}
