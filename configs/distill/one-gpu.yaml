# A student for one GPU of 24 GB or more: SigLIP2-base with added experts. Neither teacher is gated.
base: distill/laptop
teachers: {dinov2: facebook/dinov2-with-registers-base}
warm_start:
  experts: {count: 8, active: 2, width: 64}
sizes:
  - {max_pixels: 102400, square: true}  # 320²
  - {max_pixels: 200704, square: true}  # 448²
calibration_images: 1024
validation_images: 128
max_images: null
train:
  steps: 20000
  max_epochs: 6
  tokens: 19000
  lr: 1.0e-3
  balance_rate: 1.0e-3
  cache_gb: 0
  save_every: 1000
