# A tiny mixture-of-experts student from scratch, for small generated images.
task: distill
teachers:
  siglip2: google/siglip2-base-patch16-224
  dinov2: facebook/dinov2-with-registers-small
encoder:
  width: 128
  layers: 4
  heads: 4
  head_width: 32
  # A CPU has fused kernels for LayerNorm and none for the paper's RMSNorm.
  norm: layer
  qk_norm: false
  sinks: false
  experts: {count: 4, active: 2, width: 96}
sizes:
  - {min_pixels: 15000, max_pixels: 16384}
calibration_images: 128
validation_images: 32
max_images: 768
train:
  steps: 240
  tokens: 1104
  optimizer: muon
  lr: 3.0e-3
