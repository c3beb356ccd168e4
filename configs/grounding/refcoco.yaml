# The paper's best setting: a distilled student, with Gram anchoring. Set student=DIRECTORY.
# Each value is marked [paper], or [ours] where the paper does not state it.
task: grounding
vlm:
  text_encoder: teacher  # [ours]: the region head needs it. The paper's model embeds text itself.
  text_experts: {count: 28, active: 6, width: 384}  # [paper], except for the width
  shared_experts: {count: 8, active: 2, width: 384}  # [paper], except for the width
  taps: [6, 12]  # [ours], as is the head
head:
  {kind: regions, neck_blocks: 3, candidates: 256, training_candidates: 128, refiners: [votes, samples, votes],
   embeds_patches: true, fuses_boxes: true, shortlist: 16, layers: 5, dropout: 0.1, mask_layers: 3}
loss:
  gram: 300  # [paper] has the term. Its weight is [ours], as is all that follows.
  proposal: 2
  refinement: 4
resolution: {max_pixels: 200704, square: true}  # 448²
scale_jitter: 0.4286
crop: 0.4
expressions: {per_image: 16}
validation_images: 1500
train:
  steps: 20000
  max_epochs: 30
  tokens: 8192
  lr: 5.0e-4
  pretrained_lr_scale: 0.1
  recompute: true
  weight_decay: 0.05
  save_every: 1000
