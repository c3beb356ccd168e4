# The defaults of `deixis curate`: DINOv2-small embeddings, and cluster counts derived from the pool's size.
task: curation
