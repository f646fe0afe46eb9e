dataset:
  _target_: gacli.data.tfds_set.open_bundled
  shuffle: true
  drop_remainder: false
  validation_fraction: null
  augment:
    flip: false
    crop_padding: 0
  image_size: null
  channels: null
  cache: auto
  train_split: train[:50]
  validation_split: test[:20]
model:
  _target_: gacli.models.mlp.build
  freeze: []
  hidden: []
  dropout: 0.0
task:
  name: classification
  loss: null
  metrics: []
optimizer:
  _target_: keras.optimizers.SGD
  learning_rate: 0.07704081248969055
  weight_decay: null
  clipnorm: null
  clipvalue: null
  global_clipnorm: null
  use_ema: false
  ema_momentum: 0.99
  ema_overwrite_frequency: null
  momentum: 0.0
  nesterov: false
schedule:
  name: constant
  warmup_steps: 0
accumulation:
  name: model
strategy:
  name: auto
  accelerator: auto
  devices: auto
  workers: null
  resource_spec: null
  port: null
  communication: auto
  join_timeout_seconds: 300.0
  peer_timeout_seconds: 30.0
  tpu: null
global_batch_size: 16
accum_steps: null
micro_batch_size: null
epochs: 2
max_steps: null
seed: 0
deterministic: false
precision: float32
jit: false
batch_norm:
  mode: keep
  group_size: 16
adaptive_clipping:
  enabled: false
  clip_factor: 0.01
  eps: 0.001
validation:
  every_steps: null
  metric: val_loss
  direction: auto
  patience: null
  min_delta: 0.0
callbacks: []
checkpoint:
  every_steps: null
  every_seconds: 60.0
  keep: 1
max_restarts: 0
memory_limit: null
log_every_steps: 1
profile:
  steps: null
verify:
  steps: 8
import_dir: null
