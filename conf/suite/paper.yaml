# @package _global_
# The ten families of MODeL's figures.
defaults:
  - override /model: [alexnet, mnasnet, resnet18, resnet3d, vgg11, vit, mobilenet, bert, transformer, xlmr]
