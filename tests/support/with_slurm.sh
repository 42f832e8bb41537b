#!/usr/bin/env bash
# Runs a command beside a real one-node Slurm, in namespaces with no route out. Needs root, slurm-wlm and munge.
# Usage: tests/support/with_slurm.sh .venv/bin/pytest -m long -k slurm
set -euo pipefail

if [ -z "${INSIDE_SLURM:-}" ]; then
    INSIDE_SLURM=1 exec unshare --net --uts --mount --pid --fork --mount-proc "$0" "$@"
fi

state=$(mktemp -d)
chmod 755 "$state"
trap 'rm -rf "$state"' EXIT
hostname node0
ip link set lo up
ip link add eth0 type veth peer name eth1
ip address add 192.0.2.1/24 dev eth0
ip link set eth0 up
ip link set eth1 up
printf '127.0.0.1 localhost\n192.0.2.1 node0\n' >"$state/hosts"
mount --bind "$state/hosts" /etc/hosts

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
MpiDefault=none
ReturnToService=2
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
NodeName=node0 CPUs=2 State=UNKNOWN
PartitionName=all Nodes=node0 Default=YES State=UP
CONF
mungekey --keyfile="$state/munge.key"
munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" --pid-file="$state/munge.pid" \
    --log-file="$state/munge.log" --seed-file="$state/munge.seed"
slurmctld
slurmd
for _ in $(seq 60); do
    [ "$(sinfo -h -o %T 2>/dev/null)" = idle ] && break
    sleep 1
done
[ "$(sinfo -h -o %T)" = idle ] || { tail "$state"/slurm*.log >&2; exit 1; }
"$@"
