# @package models
# The sizes of Llama 2 7B.
llama:
  transformers: llama
  head: causal_lm
  seq_len: 2048
  options:
    vocab_size: 32000
    hidden_size: 4096
    num_hidden_layers: 32
    num_attention_heads: 32
    intermediate_size: 11008
    max_position_embeddings: 4096
    attn_implementation: sdpa # or eager
