# @package models
# Each of the twelve flow predictions joins the loss.
raft:
  torchvision: raft_small
  inputs: [[batch, 3, 520, 960], [batch, 3, 520, 960]]
