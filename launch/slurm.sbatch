#!/bin/bash
# A job that saves and queues itself again when its time runs out.
#
#   sbatch --nodes 4 --gpus-per-node 8 launch/slurm.sbatch --config configs/fsdp.yaml train.py
#
# The script resumes with sw.load(..., missing_ok=True), and saves and exits when world().should_stop().
#
#SBATCH --job-name=shardwright
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -u

warned=false
srun --kill-on-bad-exit shardwright launch ${NPROC:+--nproc "$NPROC"} "$@" &
step=$!
trap 'warned=true; kill -USR1 "$step"' USR1

# `wait` also returns when the signal comes.
while kill -0 "$step" 2>/dev/null; do
    wait "$step"
done
wait "$step"
status=$?

if "$warned"; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
