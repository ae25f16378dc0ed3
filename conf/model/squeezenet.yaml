# @package models
squeezenet:
  torchvision: squeezenet1_0
