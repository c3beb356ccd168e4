# Every stage on one GPU, warm-started, from sentences, detection labels or both.
task: pipeline
student:
  base: distill/one-gpu
grounder:
  base: grounding/one-gpu
