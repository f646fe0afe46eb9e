# @package _global_
# MNIST with the optimizer wrapper: 10 micro-batches of 128 on each mirrored replica.
#
#     gacli train experiment=mnist_accumulate
#
# Not measured on MNIST. With dataset=fashion_mnist_small on two CPU replicas, its 6 steps reach
# 0.240 validation accuracy.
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
