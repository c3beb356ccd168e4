# The first stage with the paper's dense 30M student.
base: distill/paper-stage1
encoder:  # [paper]: the released model
  {width: 384, layers: 12, heads: 6, head_width: 64, dense_width: 1536, norm: rms_weightless, experts: null}
