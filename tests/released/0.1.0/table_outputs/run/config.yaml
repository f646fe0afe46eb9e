dataset:
  _target_: gacli.data.table.open_table
  shuffle: true
  drop_remainder: false
  validation_fraction: null
  test_fraction: 0.15
  fold: null
  folds: null
  split_seed: null
  augment:
    flip: false
    crop_padding: 0
    resized_crop: false
    rotation: 0.0
    color_jitter: 0.0
    hue: 0.0
    erasing: 0.0
    mixup: 0.0
    cutmix: 0.0
    mix_probability: 1.0
    function: null
  image_size: null
  channels: null
  cache: auto
  path: /proc/self/cwd/data/sales.csv
  validation_path: null
  test_path: null
  encoding: null
  delimiter: null
  header: auto
  columns: []
  skip_unlabelled: false
  label:
  - price
  - kind
  - tags
  ignore: []
  categorical: []
  decimal: null
  texts: []
  sequence_length: 128
  images: null
  image_dir: null
  skip_corrupt: false
  dates: null
  date_order: null
  weight: null
  group: null
  id: id
model:
  _target_: gacli.models.mlp.build
  freeze: []
  hidden:
  - 3
  dropout: 0.0
task:
  name: multi_output
  loss: null
  loss_scope: auto
  metrics: []
  class_weights: balanced
  label_smoothing: 0.0
  outputs:
    tags:
      task: multi_label
      weight: 1.0
      loss: null
      metrics: []
      class_weights: null
      label_smoothing: null
      threshold: null
      separator: null
    kind:
      task: auto
      weight: 2.0
      loss: null
      metrics: []
      class_weights: null
      label_smoothing: null
      threshold: null
      separator: null
optimizer:
  _target_: keras.optimizers.Adam
  no_decay: []
  groups: []
  learning_rate: 0.02
  weight_decay: null
  clipnorm: null
  clipvalue: null
  global_clipnorm: null
  use_ema: false
  ema_momentum: 0.99
  ema_overwrite_frequency: null
  beta_1: 0.9
  beta_2: 0.999
  epsilon: 1.0e-07
  amsgrad: false
schedule:
  name: constant
  warmup_steps: 0
  warmup_ratio: 0.0
  final_ratio: 0.0
  decay_ratio: 0.2
  factor: 0.1
  every_steps: null
  every_epochs: null
  after_epochs: []
  patience: 2
  min_delta: 0.0001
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
  shard_optimizer: auto
  join_timeout_seconds: 300.0
  peer_timeout_seconds: 30.0
  tpu: null
global_batch_size: 12
accum_steps: 3
micro_batch_size: null
micro_batch_tokens: null
trim_padding: auto
loss_chunk_tokens: auto
epochs: null
max_steps: 9
seed: 0
deterministic: false
precision: float32
tf32: true
jit: false
recompute: auto
lora:
  rank: null
  alpha: null
  dropout: null
  targets: []
  path: null
batch_norm:
  mode: keep
  group_size: 16
adaptive_clipping:
  enabled: false
  clip_factor: 0.01
  eps: 0.001
validation:
  every_steps: 3
  metric: val_loss
  direction: auto
  patience: null
  min_delta: 0.0
callbacks: []
checkpoint:
  every_steps: 5
  every_seconds: 60.0
  keep: 3
max_restarts: 0
memory_limit: null
log_every_steps: 1
noise_scale: false
tracker:
  name: none
  project: null
  run_name: null
  tags: []
  uri: null
  offline: false
  log_models: true
  timeout_seconds: 30.0
profile:
  steps: null
verify:
  steps: 8
import_dir: null
