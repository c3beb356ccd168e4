# The first stage with the paper's dense 70M student.
base: distill/paper-stage1
encoder:  # [paper]: the released model
  {width: 512, layers: 12, heads: 8, head_width: 64, dense_width: 2048, norm: rms_weightless, experts: null}
