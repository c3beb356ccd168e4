# Every stage on generated scenes, in minutes on a CPU. Needs no data and no account.
task: pipeline
scenes: {train: 10000, test: 300}
student:
  base: distill/quickstart
grounder:
  base: grounding/quickstart
