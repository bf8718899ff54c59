#!/usr/bin/env bash
# sbatch examples/slurm.sbatch examples/classifier.py runs/classifier 100000
# Two minutes before the wall time, the run saves, and the job goes back into the queue until the run is finished.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# srun starts the ranks itself: torchrun would turn their status 75, "not finished", into a plain failure.
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
srun bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec python "$@"' rank "$@"
status=$?

# A script that is signalled before its training has begun dies of the signal, with 128 plus its number.
if [ "$status" -eq 75 ] || [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
