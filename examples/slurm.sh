#!/usr/bin/env bash
# From the checkout, with the arguments of multi_node.sh:
#
#   sbatch --nodes 4 examples/slurm.sh examples/recipes/qwen3-30b-a3b.yaml --data-path ... --save RUN --load RUN
#
# The run saves and stops before its time is up, and when it is pre-empted. Submit the same command again to go on.
#SBATCH --job-name megatron-moe
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
#SBATCH --exclusive
#SBATCH --time 4:00:00
#SBATCH --signal TERM@600
set -euo pipefail
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export HEAD NODES=$SLURM_JOB_NUM_NODES RUN_ID=$SLURM_JOB_ID
srun --kill-on-bad-exit examples/multi_node.sh "$1" --exit-duration-in-mins 225 "${@:2}"
