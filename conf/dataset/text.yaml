# @package _global_
# Lines or JSON Lines at dataset.path. With labels, add task=classification.
dataset:
  _target_: gacli.data.text.open_text
task:
  name: language_model
