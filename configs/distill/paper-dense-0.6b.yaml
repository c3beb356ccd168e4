# The first stage with the paper's dense 0.6B student.
base: distill/paper-stage1
encoder:  # [paper]: the released model
  {width: 1280, layers: 18, heads: 16, head_width: 80, dense_width: 5120, norm: rms, experts: null}
train: {tokens: 12834, accumulation: 4}  # The same batch, in packs whose activations fit in 40 GB.
