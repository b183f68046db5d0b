#!/bin/bash
# A Slurm job in which srun starts `distnn launch` on each node, for restarts, tagged lines and a log for each rank:
#
#   RANKS_PER_NODE=8 sbatch --nodes 4 cluster/launch.sbatch train.py --epochs 10
#
#SBATCH --job-name=distnn
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=01:00:00
set -euo pipefail

# A key for this job alone, so that the nodes need not share a home folder.
DISTNN_SECRET=$(python -c 'import secrets; print(secrets.token_hex(32))')
export DISTNN_SECRET

# SLURM_NODEID is read on each node; the other variables, here.
srun --kill-on-bad-exit sh -c 'exec distnn launch --node-rank "$SLURM_NODEID" "$@"' sh \
    -n "${RANKS_PER_NODE:-2}" --nnodes "$SLURM_JOB_NUM_NODES" \
    --master-addr "$SLURMD_NODENAME" --master-port $((20000 + SLURM_JOB_ID % 12000)) \
    --max-restarts "${MAX_RESTARTS:-0}" --log-dir "logs/$SLURM_JOB_ID" "$@"
