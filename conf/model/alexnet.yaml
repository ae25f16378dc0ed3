# @package models
alexnet:
  torchvision: alexnet
