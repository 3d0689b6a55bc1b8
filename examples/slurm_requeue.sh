#!/usr/bin/env bash
# A job that saves before its time limit or a preemption, and goes on when Slurm runs it again.
#     sbatch examples/slurm_requeue.sh train.py --your --arguments
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
slots=${SLURM_GPUS_ON_NODE:-1}
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/\$/:$slots/" | paste -sd,)

hvdrl run -H "$hosts" --grace 150 --checkpoint-dir "checkpoints/$SLURM_JOB_ID" "$@" &
job=$!
trap 'kill -USR1 $job' USR1
trap 'kill -TERM $job' TERM
while
    wait $job
    code=$?
    kill -0 $job 2>/dev/null # A signal ends the wait, but not yet the job.
do :; done

# Slurm requeues a preempted job by itself. At the time limit it has to be asked.
if [ $code = $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
