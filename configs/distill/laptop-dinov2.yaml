# A small student for a CPU: DINOv2-small with added experts. Its SigLIP2 head learns only concepts in the training images.
task: distill
teachers:
  siglip2: google/siglip2-base-patch16-224
  dinov2: facebook/dinov2-with-registers-small
warm_start:
  source: facebook/dinov2-with-registers-small
  experts: {count: 8, active: 2, width: 64}
sizes:
  - {min_pixels: 38416, max_pixels: 50176}  # 196² to 224²
calibration_images: 640
max_images: 960
train:
  steps: 120
  max_epochs: 3
  tokens: 3100
  lr: 5.0e-4
  pretrained_lr_scale: 0.02
  cache_gb: 2
  save_every: 100
