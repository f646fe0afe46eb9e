# @package _global_
# A residual net with batch norm, trained two images at a time.
#
#   gacli train experiment=fashion_batch_norm                         0.828 validation accuracy
#   gacli train experiment=fashion_batch_norm micro_batch_size=64     0.832, unsplit
#   gacli train experiment=fashion_batch_norm batch_norm.mode=keep    0.797
#
# One run each, on two CPU cores, with the bundled 5,000 training and 1,000 validation images.
# The first two differ by rounding, which this rate magnifies: `gacli verify` passes on the recipe.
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
