#!/bin/bash
#SBATCH --job-name=grpo-train
#SBATCH --partition=train
#SBATCH --time=24:00:00
#SBATCH --nodes=4
#SBATCH --ntasks=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=34
#SBATCH --gres=gpu:h100:8
#SBATCH --mem=489G
#SBATCH --output="FOLDER/runs/qwen3_30b_a3b_grpo/logs/slurm-%j.log"
#SBATCH --open-mode=append
#SBATCH --signal=B:USR2@600
#SBATCH --requeue

trap '' USR2  # until the controller handles it
export SUBMITIT_EXECUTOR=slurm SUBMITIT_LOG_LEVEL=WARNING PYTHONSAFEPATH=1
export HF_HUB_OFFLINE=1  # submit has filled the caches
exec PYTHON -u -m submitit.core._submit FOLDER/runs/qwen3_30b_a3b_grpo/slurm
