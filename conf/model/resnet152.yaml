# @package models
resnet152:
  torchvision: resnet152
