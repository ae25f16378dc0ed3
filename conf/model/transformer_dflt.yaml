# @package models
transformer_dflt:
  factory: lowtide.zoo.networks:transformer
  inputs: [[10, batch, 512], [20, batch, 512]]
