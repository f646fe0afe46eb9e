# @package _global_
# MNIST with the optimizer wrapper: 10 micro-batches of 128 on each mirrored replica.
defaults:
  - override /dataset: mnist
  - override /model: mlp
  - override /optimizer: sgd
  - override /strategy: mirrored
  - override /accumulation: optimizer

optimizer:
  learning_rate: 0.01
global_batch_size: null
micro_batch_size: 128
accum_steps: 10
epochs: 3
