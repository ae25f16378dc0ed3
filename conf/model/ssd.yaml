# @package models
# SSD300 on VGG-16: the backbone and the head. Box matching and NMS read tensor values in Python, and are left out.
ssd:
  factory: lowtide.zoo.networks:ssd
  inputs: [[batch, 3, 300, 300]]
