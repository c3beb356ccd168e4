task: grounding
student: null
encoder:
  width: 16
  heads: 1
  head_width: 16
  norm: rms
  norm_eps: 1.0e-05
  bias: false
  qk_norm: true
  sinks: true
  dense_width: 0
  activation: swiglu
  experts:
    count: 2
    active: 1
    width: 8
  layers: 1
  patch_size: 4
  class_token: true
  registers: 4
  positions: golden
  position_grid: 16
  position_resize: bicubic
  position_antialias: true
  rotary_base: 100.0
  pixel_mean:
  - 0.5
  - 0.5
  - 0.5
  pixel_std:
  - 0.5
  - 0.5
  - 0.5
init: null
lora: null
vlm:
  text_encoder: null
  vocabulary: 64
  text_experts:
    count: 2
    active: 1
    width: 8
  shared_experts:
    count: 2
    active: 1
    width: 8
  frozen_layers: 0
head:
  width: 32
  layers: 1
  candidates: 3
  mask_width: 4
resolution:
  min_pixels: 0
  max_pixels: 900
scale_jitter: 0.0
expressions:
  per_image: 16
  kinds:
    class: 3.5
    attribute: 6.0
    position: 5.0
    order: 1.0
    depth: 1.5
    size: 1.0
    relation: 3.0
    plural: 0.5
    absent: 2.0
  rivals_weight: 2
  mirror: true
  labeller: null
loss:
  point: 1.0
  box: 2.0
  score: 1.0
  mask: 1.0
  gram: 1.0
data_weights: []
validation_images: 300
eval_data: []
train:
  steps: 4
  max_epochs: null
  tokens: 50
  accumulation: 1
  optimizer: muon
  lr: 0.03
  pretrained_lr_scale: 0.1
  warmup: 0.05
  final_lr_scale: 0.02
  weight_decay: 0.02
  beta2: 0.98
  clip_norm: 1.0
  balance_rate: 0.001
  precision: fp32
  average: 0.0
  shard: false
  recompute: false
  compile: false
  trackers: []
  seed: 0
  workers: null
  cache_gb: 4.0
  log_every: 20
  validate_every: 1000
  save_every: 2
