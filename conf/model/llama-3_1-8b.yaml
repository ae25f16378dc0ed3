# @package models
llama-3_1-8b:
  aliases: [llama-3.1-8b, Llama-3.1-8B]
  transformers: llama
  head: causal_lm
  seq_len: 2048
  options:
    vocab_size: 128256
    hidden_size: 4096
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    intermediate_size: 14336
    max_position_embeddings: 131072
