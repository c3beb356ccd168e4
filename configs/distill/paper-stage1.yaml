# The paper's first stage: its top-6 MoE student at up to 256², on 32 A100s. Give OpenLVD-200M's images as --data.
# Each value is marked [paper], or [ours] where the paper does not state it.
task: distill
teachers:  # [paper]
  siglip2: google/siglip2-so400m-patch16-naflex
  dinov3: facebook/dinov3-vitl16-pretrain-lvd1689m
encoder:  # [paper]: the released model
  {width: 768, layers: 18, heads: 8, head_width: 128, experts: {count: 28, active: 6, width: 384}}
sizes:
  - {min_pixels: 16384, max_pixels: 65536}  # [paper]: native aspect ratio, up to 256²
loss:
  relation: arkd  # [paper]
  phi_s: true  # [paper]
  summary: 1.0  # [ours], as are the other weights, which stay at 1
calibration_images: 100000  # [ours]
validation_images: 2048  # [ours]
train:
  steps: 50000  # [paper]
  # [paper]: 230B tokens in both stages together. [ours]: the same batch in both, and its division into packs.
  # 32 GPUs x 3 packs x 17,112 tokens = 1,642,752 tokens per step.
  # 50,000 steps (82.1B) + 90,000 steps (147.8B) = 230B tokens. On N GPUs, set accumulation to 96 / N.
  tokens: 17112
  accumulation: 3
  lr: 1.0e-3  # [ours], as is all that follows
  compile: true
  final_lr_scale: 0.1
  warmup: 0.01
  beta2: 0.999
  cache_gb: 0
  validate_every: 2000
  save_every: 1000
