# @package models
vgg16:
  torchvision: vgg16
