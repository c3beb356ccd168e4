# A full-scale grounder, for one GPU. Set student=DIRECTORY, and give boxes and sentences as --data.
task: grounding
vlm:
  text_encoder: teacher
  frozen_layers: 6
  taps: [4, 8, 10]
  window: 16
  fuse_overview: true
  hints: false
  text_experts: {count: 4, active: 2, width: 192}
  shared_experts: null
  experts_norm: true
head:
  kind: regions
  width: 256
  pixel_stem: true
  neck_layers: 2
  neck_blocks: 3
  candidates: 256
  training_candidates: 128
  refiners: [votes, samples, votes]
  embeds_patches: true
  fuses_boxes: true
  text_styles: true
  exemplars: true
  shortlist: 16
  layers: 5
  dropout: 0.1
  mask_width: 32
  mask_layers: 3
resolution: {max_pixels: 65536, square: true}  # 256²
scales: [1, 1, 1.75]  # Every third batch is 448².
crop: 0.4
mosaic: 0.5
expressions:
  per_image: 16
  caption_phrases: 0
  sentences_weight: 4  # About half of the views have sentences.
  kinds:
    {class: 2.5, plural: 3, attribute: 2.5, position: 2, order: 0.5, depth: 0.7, size: 0.6, relation: 1.2, region: 7,
     negation: 4, description: 0.7, absent: 1.2, near miss: 1.8}
  labeller: {crop_size: 176, min_area: 0.03, max_images: 60000}
  regions: {segmenter_size: 640, mask_photos: 16000}
loss: {proposal: 2, refinement: 4, point: 0.7, score: 1.5, naming: 1.5, mask: 2, gram: 300, feature: 3}
validation_images: 300
train:
  steps: 12000
  tokens: 28224  # 110 images of 256², or 36 of 448²
  optimizer: muon
  lr: 2.0e-3
  pretrained_lr_scale: 0.05
  warmup: 0.03
  weight_decay: 0.05
  compile: true
  cache_gb: 0
  validate_every: 4000
  save_every: 4000
  log_every: 100
