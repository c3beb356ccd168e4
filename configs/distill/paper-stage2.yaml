# The paper's second stage, up to 768². Set init=STAGE1, and give --data twice: OpenLVD-200M, then large images.
base: distill/paper-stage1
encoder: null
data_weights: [0.065, 1]  # [ours]: an epoch has as many OpenLVD images as large images, 13M
sizes:  # [paper]: the five resolutions. [ours]: their weights.
  - {data: [1], min_pixels: 16384, max_pixels: 65536, weight: 1}  # up to 256²
  - {data: [1], min_pixels: 16384, max_pixels: 147456, weight: 1}  # native size, up to 384²
  - {data: [2], min_pixels: 16384, max_pixels: 65536, weight: 1}  # reduced to 256²
  - {data: [2], min_pixels: 16384, max_pixels: 262144, weight: 1}  # reduced to 512²
  - {data: [2], min_pixels: 16384, max_pixels: 589824, weight: 2}  # up to 768²
train:
  steps: 90000  # [paper]: 147.8B tokens, at the first stage's 1,642,752 per step
  lr: 3.0e-4  # [ours]
  pretrained_lr_scale: 1.0  # The first stage's weights train at the full rate.
