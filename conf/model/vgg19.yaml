# @package models
vgg19:
  torchvision: vgg19
