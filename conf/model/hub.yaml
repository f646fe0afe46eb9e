# @package _global_
# A keras-hub preset or an hf:// name (model.preset). Needs the hub extra.
model:
  _target_: gacli.models.hub.build
batch_norm:
  mode: freeze
