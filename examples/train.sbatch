#!/bin/bash
# Two nodes with four GPUs each train one run. Overrides follow the script's name:
#
#     sbatch examples/train.sbatch model=resnet global_batch_size=1024 epochs=90
#
# `gacli` must be on PATH, as it is if you submit from its environment.
#SBATCH --job-name=gacli
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
# Two minutes before the time limit, the run checkpoints and stops.
#SBATCH --signal=TERM@120
# A pre-empted job comes back with the same id, and continues. Its first node may be another, so
# keep outputs/ where any node can reach it.
#SBATCH --requeue
#SBATCH --open-mode=append

# Some versions of Slurm do not pass --cpus-per-task on to srun.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    gacli train strategy=multi_worker resume=auto "run_dir=outputs/slurm-$SLURM_JOB_ID" "$@"
