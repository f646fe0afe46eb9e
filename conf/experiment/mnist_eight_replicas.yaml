# @package _global_
# MNIST on 8 replicas of 32 examples: eight GPUs, or else eight logical CPU devices.
#
#     gacli train experiment=mnist_eight_replicas
#
# Not measured on MNIST. With dataset=fashion_mnist_small on logical CPU devices, it reaches 0.813
# validation accuracy.
defaults:
  - override /dataset: mnist
  - override /model: mlp
  - override /optimizer: adam
  - override /strategy: mirrored

model:
  dropout: 0.2
strategy:
  devices: 8
global_batch_size: 256
epochs: 5
