# @package models
swin:
  torchvision: swin_t
