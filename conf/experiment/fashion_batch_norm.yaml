# @package _global_
# A residual net with batch norm, trained two images at a time.
defaults:
  - override /model: resnet
  - override /schedule: cosine

batch_norm:
  mode: batch
optimizer:
  learning_rate: 1e-2
global_batch_size: 64
micro_batch_size: 2
epochs: 3
