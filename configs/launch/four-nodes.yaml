# On each node: accelerate launch --config_file four-nodes.yaml --machine_rank N --main_process_ip FIRST -m deixis train ...
# The data and the run directory must be on a file system that all nodes share.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 4
num_processes: 32
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
use_cpu: false
