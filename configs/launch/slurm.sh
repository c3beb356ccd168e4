#!/usr/bin/env bash
# sbatch slurm.sh four-nodes.yaml pipeline/paper --data ... --out RUN
# Submit it again after the time limit: the run saves a checkpoint on SIGTERM and resumes from it.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
set -euo pipefail

FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export FIRST_NODE
# The launcher would kill its processes 30 s after the signal, however long their save takes.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280
# If the nodes cannot reach one another by their host names, name the interface that connects them:
# export GLOO_SOCKET_IFNAME=eth0

# Since Slurm 22.05, srun may not inherit --cpus-per-task.
# Single quotes, because each node must read its own SLURM_NODEID.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  bash -c 'exec accelerate launch --config_file "$1" --machine_rank "$SLURM_NODEID" --main_process_ip "$FIRST_NODE" \
  -m deixis train "${@:2}" --resume' launch "$@"
