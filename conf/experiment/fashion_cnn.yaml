# @package _global_
# Two convolutions with pooling on the full Fashion-MNIST.
#
#   gacli train experiment=fashion_cnn                                    0.9226 test accuracy
#   gacli train experiment=fashion_cnn strategy=mirrored accum_steps=3    0.9205
#
# One run each, on two CPU cores; the first was stopped and resumed at step 2,329. The data set's
# published figure for two convolutions with pooling is 0.916. To prepare the data offline, run
# scripts/prepare_fashion_mnist.py.
defaults:
  - override /dataset: fashion_mnist
  - override /model: cnn
  - override /schedule: cosine

model:
  filters: [16, 32]
  padding: same
  hidden: [128]
  dropout: 0.25
optimizer:
  learning_rate: 3e-3
global_batch_size: 128
epochs: 10
