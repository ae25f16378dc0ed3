# @package models
deeplab:
  torchvision: deeplabv3_resnet50
  min_train_batch: 2
