# @package models
resnet3d:
  torchvision: r3d_18
  inputs: [[batch, 3, 1, 112, 112]]
