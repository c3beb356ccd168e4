# An open-vocabulary grounder for real images, trained on a CPU. Set student=DIRECTORY.
task: grounding
vlm:
  text_encoder: teacher
  frozen_layers: 11
  taps: [4, 7]
  window: 16
  hints: false
  text_experts: {count: 2, active: 1, width: 192}
  shared_experts: null
head:
  kind: regions
  width: 192
  neck_layers: 0
  neck_blocks: 2
  candidates: 200
  training_candidates: 64
  refiners: [votes, votes]
  embeds_patches: true
  fuses_boxes: true
  shortlist: 12
  layers: 3
  dropout: 0.2
  mask_layers: 2
prior_share: 0.35
resolution: {max_pixels: 65536, square: true}  # 256²
variants: 1  # Each new augmentation costs an encoder pass, and each new text a text tower pass.
redraws: true
expressions:
  per_image: 9
  more_sentences: 7
  sentences_weight: 3
  kinds:
    {class: 3, attribute: 6, position: 6, order: 1, depth: 1.5, size: 1, relation: 2, plural: 0.5, absent: 1,
     region: 5, negation: 1.5, description: 3, near miss: 2}
  labeller: {crop_size: 176, min_area: 0.04}
  regions: {segmenter_size: 384, region_photos: 600, mask_photos: 300, weight: 3}
loss: {proposal: 2, refinement: 5, point: 0.5, mask: 3}
validation_images: 150
train:
  steps: 2400
  validate_every: 2400
  max_epochs: 30
  tokens: 4096
  optimizer: muon
  lr: 3.0e-3
  weight_decay: 0.12
  pretrained_lr_scale: 0
  cache_gb: 3
  disk_cache_gb: 16
  save_every: 200
