#!/bin/bash
# RL on two nodes of eight GPUs. Run `sbatch slurm.sh` in a workspace on a shared file system, with
# Trimtab's environment active and this in params.yaml:
#   launch: {rl: srun torchrun --no-python}
# A job that is requeued, or submitted again, resumes from its last checkpoint.
#SBATCH --job-name=trimtab
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# torchrun reads its flags from these.
export PET_NNODES=$SLURM_JOB_NUM_NODES PET_NPROC_PER_NODE=8 PET_RDZV_BACKEND=c10d
export PET_RDZV_ID=$SLURM_JOB_ID PET_RDZV_ENDPOINT=$SLURMD_NODENAME:29500

exec trimtab run
