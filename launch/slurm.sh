#!/usr/bin/env bash
# One run as a Slurm job, which saves and goes back into the queue when it is preempted or its time is nearly up:
#     sbatch --nodes 2 --gpus-per-node 8 --time 4:00:00 launch/slurm.sh nano --data "my texts/"
# OXJAX names the program, if it is not the `oxjax` on PATH. Three minutes must hold a step and a checkpoint.
# It takes each node whole, with all its CPUs and memory. To share one, give sbatch --oversubscribe, -c and --mem.
#SBATCH --job-name=oxjax
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@180
set -euo pipefail
if [ -z "${SLURM_JOB_ID:-}" ] || [ $# -lt 1 ]; then
    echo "usage: sbatch [flags of sbatch] $0 CONFIG [flags of oxjax train]" >&2
    exit 2
fi
STOPPED=75 TERMINATED=143 # After a checkpoint, and before the first step.

host=127.0.0.1
[ "$SLURM_JOB_NUM_NODES" -eq 1 ] || host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export OXJAX_COORDINATOR=${OXJAX_COORDINATOR:-$host:$((20000 + SLURM_JOB_ID % 10000))}
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-}
[ -n "$SRUN_CPUS_PER_TASK" ] || unset SRUN_CPUS_PER_TASK
# Whatever the first start was told, a later one continues from the checkpoints that it left. A path does that too.
resume='' previous=''
for word; do
    case $previous=$word in --resume=*) resume=$word ;; *=--resume=*) resume=${word#--resume=} ;; esac
    previous=$word
done
[ "${SLURM_RESTART_COUNT:-0}" -eq 0 ] || [ -d "$resume" ] || set -- "$@" --resume auto

# Tasks that share a node take one GPU each, unless Slurm has already bound them.
# shellcheck disable=SC2016
task='export OXJAX_NUM_PROCESSES=$SLURM_NTASKS OXJAX_PROCESS_ID=$SLURM_PROCID
case $SLURM_NTASKS:${CUDA_VISIBLE_DEVICES:-} in
"$SLURM_JOB_NUM_NODES":*) ;;
*,*) export JAX_LOCAL_DEVICE_IDS=$SLURM_LOCALID ;;
esac
exec "$@"'

trap : TERM # Stay until the tasks have saved.
status=0
srun --wait=60 sh -c "$task" sh "${OXJAX:-oxjax}" train "$@" --stopped-status $STOPPED || status=$?

# A job that is no longer running has been cancelled, or Slurm is requeueing it already.
if [[ $status =~ ^($STOPPED|$TERMINATED)$ ]] && [ "$(squeue -h -j "$SLURM_JOB_ID" -o %T)" = RUNNING ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
