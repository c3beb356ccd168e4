# A full-scale successor to deixis-base, for one GPU. Give boxes, regions and sentences as --data.
task: pipeline
student:
  base: distill/base
grounder:
  base: grounding/base
