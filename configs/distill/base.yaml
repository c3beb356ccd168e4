# The student of pipeline/base: SigLIP2-base, frozen, with 7M added parameters that learn DINOv2-base's features.
task: distill
teachers:
  siglip2: google/siglip2-base-patch16-224
  dinov2: facebook/dinov2-with-registers-base
warm_start:
  source: google/siglip2-base-patch16-224
  experts: {count: 4, active: 2, width: 80}  # 4.4M parameters
  dense_layers: 6  # These blocks run once, for both the student and the SigLIP2 teacher.
head_widths: {siglip2: 128}  # 0.8M parameters: it only cancels the experts' output. The DINOv2 head has 1.8M.
sizes:
  - {max_pixels: 65536, square: true}  # 256²
loss: {summary: 0.25, relational: 0.25}  # A grounder reads patches, and per-image terms have noisier gradients.
calibration_images: 512
validation_images: 128
train:
  steps: 900
  tokens: 32768  # 128 images. The kernels then outlast their launches, so the run needs no compilation.
  optimizer: muon
  lr: 3.0e-3
  pretrained_lr_scale: 0
  balance_rate: 3.0e-3
  cache_gb: 0
  save_every: 1000
