# @package _global_
# A network from keras.applications (model.name), under a new head.
model:
  _target_: gacli.models.application.build
batch_norm:
  mode: ghost
