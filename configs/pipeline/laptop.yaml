# Every stage on any set with boxes, warm-started, in an hour or two on 2 CPU cores.
task: pipeline
student:
  base: distill/laptop
grounder:
  base: grounding/laptop
