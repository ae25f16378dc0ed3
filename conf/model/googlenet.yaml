# @package models
# Both auxiliary heads join the loss.
googlenet:
  torchvision: googlenet
  options: {init_weights: true}
