# @package models
resnet101:
  torchvision: resnet101
