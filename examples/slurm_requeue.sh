#!/usr/bin/env bash
# A job that saves before its time limit or a preemption, and goes on when Slurm runs it again.
#     sbatch examples/slurm_requeue.sh train.py --your --arguments
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
exec hvdrl run --requeue --checkpoint-dir "checkpoints/$SLURM_JOB_ID" "$@"
