#!/bin/bash
# A Slurm job in which srun starts each rank. Submit it with distnn's environment active:
#
#   sbatch --nodes 4 --ntasks-per-node 8 --cpus-per-task 4 cluster/train.sbatch train.py --epochs 10
#
#SBATCH --job-name=distnn
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=01:00:00
set -euo pipefail

# A key for this job alone, so that the nodes need not share a home folder.
DISTNN_SECRET=$(python -c 'import secrets; print(secrets.token_hex(32))')
export DISTNN_SECRET OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" python -u "$@"
