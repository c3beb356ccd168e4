# The paper's curation: 200M of 2.3B web images. An alternative to downloading the released OpenLVD-200M.
task: curation
size: 200000000  # [paper]
model: facebook/dinov3-vitb16-pretrain-lvd1689m  # [paper]
tree:
  levels: [20000000, 500000, 50000, 20000]  # [paper]
  fit_per_cluster: 50  # [paper]: 1B images
  resample: [1, 10, 5, 3]  # [ours]: those of Meta's configuration for the web
