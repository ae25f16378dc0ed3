# @package models
transformer:
  factory: lowtide.zoo.networks:transformer
  options: {d_model: 512, nhead: 1, num_encoder_layers: 1, num_decoder_layers: 1}
  inputs: [[10, batch, 512], [20, batch, 512]]
