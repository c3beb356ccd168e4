# CLIP ViT-B/32 into a ResNet-18 and a small text tower. It exports to open_clip.
task: clip
teacher: laion/CLIP-ViT-B-32-laion2B-s34B-b79K
image: {timm: timm/resnet18.a1_in1k}
text: {transformer: {width: 384, layers: 6}}
loss: {contrastive: 1.0, similarity: 0.7, temperature: 3, feature: 0.3}
train:
  steps: 50000
  max_epochs: 30
  tokens: 50176  # 256 images
  lr: 5.0e-4
  pretrained_lr_scale: 0.2
  cache_gb: 0
  save_every: 1000
