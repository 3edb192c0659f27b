# A one-node Slurm cluster with four pretended CPUs. Source this after lib.sh: the daemons listen on their usual
# ports, and end only with the script's namespaces.

start_slurm() {
  local home=$1 node
  node=$(hostname -s)
  mkdir -p "$home"/{state,spool,tmp}
  mungekey --create --keyfile="$home/munge.key"
  munged --force --key-file="$home/munge.key" --socket="$home/munge.socket" --pid-file="$home/munge.pid" \
    --log-file="$home/munge.log" --seed-file="$home/munge.seed"

  export SLURM_CONF=$home/slurm.conf
  cat >"$SLURM_CONF" <<CONF
ClusterName=farside
SlurmctldHost=$node(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$home/munge.socket
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
# PMIx refuses a job whose folder an earlier cluster has left behind.
TmpFS=$home/tmp
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/slurmd.log
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
NodeName=$node NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=ALL Default=YES
CONF
  slurmctld
  slurmd
  for _ in {1..100}; do
    [[ $(sinfo --noheader --format=%t 2>/dev/null) == idle ]] && return
    sleep 0.2
  done
  tail -n 20 "$home"/*.log >&2
  return 1
}
