# accelerate launch --config_file one-node.yaml -m deixis train ...
# Precision, accumulation and sharding are keys of the recipe, under `train`.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"
use_cpu: false
