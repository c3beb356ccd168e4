# A tiny grounder for the generated scenes, with SentencePiece text.
task: grounding
vlm:
  vocabulary: 1000
  text_experts: {count: 4, active: 2, width: 96}
  shared_experts: {count: 2, active: 1, width: 64}
head: {width: 96, layers: 2, candidates: 6, mask_width: 16}
resolution: {min_pixels: 15000, max_pixels: 16384}
expressions:
  per_image: 10
  rivals_weight: 1
  kinds: {class: 1.5, attribute: 3, position: 3, size: 1.5, relation: 3, plural: 1, absent: 1}
loss: {gram: 0.3}
validation_images: 150
train:
  steps: 1000
  tokens: 1104
  optimizer: muon
  lr: 3.0e-3
  pretrained_lr_scale: 1.0
  validate_every: 500
