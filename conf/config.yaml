# The default option of each group. Every other default is in the schema: see `--cfg job`.
defaults:
  - dataset: fashion_mnist_small
  - model: mlp
  - task: null # the dataset's usual task, else classification
  - optimizer: adam
  - schedule: constant
  - accumulation: model
  - strategy: auto
  - _self_
  - experiment: null
