# @package models
llama-3_2-1b:
  aliases: [llama-3.2-1b, Llama-3.2-1B]
  transformers: llama
  head: causal_lm
  seq_len: 2048
  options:
    vocab_size: 128256
    hidden_size: 2048
    num_hidden_layers: 16
    num_attention_heads: 32
    num_key_value_heads: 8
    intermediate_size: 8192
    max_position_embeddings: 131072
    tie_word_embeddings: true
