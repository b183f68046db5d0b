#!/bin/sh
# A job that mpiexec starts by itself, on the mpi back end. Every host needs the same paths to Python and the script.
#
#   cluster/mpiexec.sh node1:8,node2:8 train.py --epochs 10
#
# `distnn launch --backend mpi --hosts node1:8,node2:8 train.py` does the same, and also tags lines and restarts.
set -eu
hosts=${1:?give the hosts as NAME:RANKS,NAME:RANKS, and then the script}
shift
ranks=$(echo "$hosts" | tr , '\n' | awk -F: '{ total += NF > 1 ? $2 : 1 } END { print total }')

# A key for this job alone. Hydra passes the whole environment on; Open MPI, only what this list names.
DISTNN_SECRET=$(python -c 'import secrets; print(secrets.token_hex(32))')
export DISTNN_SECRET OMPI_MCA_mca_base_env_list=DISTNN_SECRET

exec "${MPIEXEC:-mpiexec}" -n "$ranks" -host "$hosts" --bind-to none "$(command -v python)" -u "$@"
