# @package models
efficientnet:
  torchvision: efficientnet_b0
