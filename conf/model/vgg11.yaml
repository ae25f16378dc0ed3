# @package models
vgg11:
  torchvision: vgg11
  aliases: [vgg]
