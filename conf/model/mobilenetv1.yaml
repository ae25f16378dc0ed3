# @package models
mobilenetv1:
  factory: lowtide.zoo.networks:mobilenet_v1
