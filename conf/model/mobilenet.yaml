# @package models
mobilenet:
  torchvision: mobilenet_v2
  aliases: [mobilenet_v2]
