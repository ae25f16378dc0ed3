# @package models
resnet50:
  torchvision: resnet50
