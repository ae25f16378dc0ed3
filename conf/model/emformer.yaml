# @package models
# It reads its lengths in Python, so they are constants: every utterance has all 400 frames.
emformer:
  factory: lowtide.zoo.networks:emformer
  requires: [torchaudio]
  options: {input_dim: 512, num_heads: 8, ffn_dim: 2048, num_layers: 20, segment_length: 4, right_context_length: 1}
  inputs: [[batch, 400, 512]]
