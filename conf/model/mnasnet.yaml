# @package models
mnasnet:
  torchvision: mnasnet0_5
