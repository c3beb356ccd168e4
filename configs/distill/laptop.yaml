# A student for a CPU: SigLIP2-base with added experts, which learn DINOv2's features and keep SigLIP2's.
task: distill
teachers:
  siglip2: google/siglip2-base-patch16-224
  dinov2: facebook/dinov2-with-registers-small
warm_start:
  source: google/siglip2-base-patch16-224
  experts: {count: 4, active: 1, width: 128}
  dense_layers: 7
sizes:
  - {max_pixels: 65536, square: true}  # 256²
calibration_images: 192
validation_images: 32
max_images: 1500
train:
  steps: 1000
  max_epochs: 3
  tokens: 1024
  optimizer: muon
  lr: 2.0e-3
  pretrained_lr_scale: 0
  balance_rate: 5.0e-3
  cache_gb: 2
  save_every: 200
