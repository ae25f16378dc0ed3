# @package _global_
# Three small models.
defaults:
  - override /model: [alexnet, resnet18, transformer]
