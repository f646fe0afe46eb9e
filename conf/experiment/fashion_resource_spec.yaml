# @package _global_
# 512 Fashion-MNIST examples, on the devices that a resource spec lists.
#
#     gacli train experiment=fashion_resource_spec strategy.resource_spec=resource_spec.yml
#
# Without the second override it runs on two CPU replicas, and reaches 0.591 validation accuracy.
defaults:
  - override /dataset: fashion_mnist_small
  - override /model: cnn
  - override /optimizer: sgd

dataset:
  train_split: train[:512]
model:
  dropout: 0.1
strategy:
  resource_spec: ${built_in:resource_spec.yml}
global_batch_size: 64
epochs: 10
