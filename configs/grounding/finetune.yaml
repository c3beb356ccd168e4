# Adapts deixis-base, or the grounder in init=DIRECTORY, to your own labels. Add lora.rank=8 for LoRA.
task: grounding
init: deixis-base
specialist: null
fit_to_data: true
tune_encoder: null
gpu_batch_factor: 3
crop: 0.5
redraws: true
expressions:
  per_image: 6
  rivals_weight: 1
  kinds: {class: 6, attribute: 1, position: 1.5, order: 0.3, depth: 0.3, size: 0.4, relation: 0.5, plural: 0.5, absent: 2}
# A few class names are learned quickly, so the box losses get the largest weights.
loss: {proposal: 2, refinement: 5, point: 0.1, score: 0.25, mask: 3, naming: 0.7}
validation_images: 40
train:
  steps: 1400
  max_epochs: 40
  min_steps: 300
  tokens: 4200
  optimizer: muon
  lr: 3.0e-3
  weight_decay: 0.1
  pretrained_lr_scale: 0.03
  keep_best: true
  cache_gb: 3
  disk_cache_gb: 10
