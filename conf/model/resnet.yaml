# @package _global_
# A small residual network with ghost batch norm.
model:
  _target_: gacli.models.resnet.build
batch_norm:
  mode: ghost
