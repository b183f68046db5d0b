#!/bin/sh
# A throwaway Slurm cluster of two nodes on this machine, for trying job scripts. It needs root and slurm-wlm.
#
#   cluster/local_slurm.sh sbatch --wait cluster/train.sbatch examples/train.py
#
# It authenticates nobody, so it runs only inside the private network of namespace_hosts.sh.
set -eu
[ -n "${ON_HOST-}" ] || exec "$(dirname "$0")/namespace_hosts.sh" 2 "$0" "$@"

state=$(mktemp -d)
daemons=
trap 'kill $daemons; wait; rm -rf "$state"' EXIT
trap 'exit 130' INT TERM
export SLURM_CONF="$state/slurm.conf"
cat >"$SLURM_CONF" <<END
ClusterName=local
SlurmctldHost=gateway
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation=$state
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/%n.pid
SlurmdSpoolDir=$state/%n
NodeName=host[0-1] CPUs=2
PartitionName=all Nodes=ALL Default=YES
END
echo CgroupPlugin=cgroup/v1 >"$state/cgroup.conf" # v2 needs systemd

slurmctld -D >"$state/log" 2>&1 &
daemons=$!
for host in host0 host1; do
    "$ON_HOST" $host exec slurmd -D >>"$state/log" 2>&1 &
    daemons="$daemons $!"
done
tries=0
until [ "$(sinfo --noheader --states=idle --format=%D 2>/dev/null)" = 2 ]; do
    tries=$((tries + 1))
    [ $tries -lt 150 ] || { cat "$state/log" >&2 && exit 1; }
    sleep 0.2
done
"$@"
