# @package models
vit:
  torchvision: vit_b_16
