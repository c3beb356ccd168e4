# The first stage with the paper's top-2 MoE student.
base: distill/paper-stage1
encoder: {experts: {active: 2}}  # [paper]
