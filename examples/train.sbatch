#!/bin/bash
# One run on two nodes of four GPUs each: sbatch examples/train.sbatch
# Submit it again after a time limit or a preemption, and it continues.
#SBATCH --job-name=rvfs
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=02:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue

# Under SLURM, JAX gives each process one GPU, so there is one task for each.
# --signal sends the tasks SIGTERM two minutes before the limit, and they save.
srun rvfs train lock --horizon 500 --distributed --out runs/lock-500 --resume --json
