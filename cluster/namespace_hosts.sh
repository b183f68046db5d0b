#!/bin/sh
# Several hosts on one Linux machine, as network namespaces on a bridge. It needs root and iproute2.
#
#   cluster/namespace_hosts.sh COUNT COMMAND...   run COMMAND in a private network that has host0, host1, ...
#
# Inside COMMAND:
#
#   $ON_HOST host1 'SHELL COMMAND'    as ssh would; mpiexec is set up to reach the hosts this way
#   ip link set host1 down            cut a host's link
#
# The network has no route out, and goes when its last process does.
set -eu
self=$(readlink -f "$0")

case ${1-} in
[1-9] | [1-9][0-9] | 1[0-9][0-9])
    [ $# -gt 1 ] && exec unshare --net --mount --uts env ON_HOST="$self" "$self" --lay-out "$@"
    ;;
--lay-out)
    count=$2
    shift 2
    mkdir -p /run/netns
    mount -t tmpfs tmpfs /run/netns
    names=$(mktemp)
    printf '127.0.0.1 localhost\n10.77.0.254 gateway\n' >"$names"
    hostname gateway
    ip link set lo up
    ip link add switch type bridge
    ip address add 10.77.0.254/24 dev switch
    ip link set switch up
    for index in $(seq 0 $((count - 1))); do
        host=host$index address=10.77.0.$((index + 1))
        echo "$address $host" >>"$names"
        ip netns add "$host"
        ip link add "$host" type veth peer name eth0 netns "$host"
        ip link set "$host" master switch up
        ip -netns "$host" address add "$address/24" dev eth0
        ip -netns "$host" link set eth0 up
        ip -netns "$host" link set lo up
    done
    chmod 644 "$names"
    mount --bind "$names" /etc/hosts
    rm "$names"
    export HYDRA_LAUNCHER=rsh HYDRA_LAUNCHER_EXEC="$self" OMPI_MCA_plm_rsh_agent="$self"
    exec "$@"
    ;;
host*)
    host=$1
    shift
    exec ip netns exec "$host" unshare --uts sh -c "hostname $host; mount -t tmpfs tmpfs /dev/shm; $*"
    ;;
esac
sed -n '2,11s/^# \{0,1\}//p' "$self" >&2
exit 2
