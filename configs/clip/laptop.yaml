# SigLIP2-base into DINOv2-small and 8 layers of its own text tower, on a CPU, from a few captions and unlabelled images.
task: clip
teacher: google/siglip2-base-patch16-224
image: {warm_start: facebook/dinov2-with-registers-small, size: 182}
text: {teacher_layers: 8, vocabulary: 32000}  # A new tower could not learn the teacher's words from so few texts.
freeze: {image: 10, text: 8}
loss: {contrastive: 0.02, similarity: 0.7, feature: 10}  # With few captions, the teacher losses must dominate.
vocabulary_texts: 800
max_items: 1200
validation_items: 64
train:
  steps: 200
  max_epochs: 4
  tokens: 4000
  lr: 1.0e-4
  pretrained_lr_scale: 0.1
  validate_every: 50
  save_every: 100
