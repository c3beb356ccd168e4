# The paper's two distillation stages, then RefCOCO. Give --data three times: OpenLVD-200M, large images, RefCOCO.
task: pipeline
first_student:
  base: distill/paper-stage1
  sizes:
    - {data: [1], min_pixels: 16384, max_pixels: 65536}
student:
  base: distill/paper-stage2
  data_weights: [0.065, 1, 1]
grounder:
  base: grounding/refcoco
