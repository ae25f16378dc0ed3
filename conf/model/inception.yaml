# @package models
# The auxiliary head joins the loss.
inception:
  torchvision: inception_v3
  options: {init_weights: true}
  inputs: [[batch, 3, 299, 299]]
  min_train_batch: 2
