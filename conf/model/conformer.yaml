# @package models
# It reads its lengths in Python, so they are constants: every utterance has all 400 frames.
conformer:
  factory: lowtide.zoo.networks:conformer
  requires: [torchaudio]
  options: {input_dim: 80, num_heads: 4, ffn_dim: 128, num_layers: 4, depthwise_conv_kernel_size: 31}
  inputs: [[batch, 400, 80]]
