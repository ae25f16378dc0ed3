# @package models
resnet18:
  torchvision: resnet18
  aliases: [resnet]
