#!/bin/bash
#SBATCH --job-name=gkd-train
#SBATCH --partition=train
#SBATCH --time=12:00:00
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=18
#SBATCH --gres=gpu:h100:4
#SBATCH --mem=262G
#SBATCH --output="FOLDER/runs/qwen3_32b_to_8b/logs/slurm-%j.log"
#SBATCH --open-mode=append
#SBATCH --signal=B:USR2@600
#SBATCH --requeue
#SBATCH hetjob
#SBATCH --job-name=gkd-rollout
#SBATCH --partition=infer
#SBATCH --time=12:00:00
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --gres=gpu:h100:8
#SBATCH --mem=80G
#SBATCH --output="FOLDER/runs/qwen3_32b_to_8b/logs/slurm-%j.log"
#SBATCH --open-mode=append
#SBATCH --signal=B:USR2@600
#SBATCH --requeue
#SBATCH hetjob
#SBATCH --job-name=gkd-teacher
#SBATCH --partition=infer
#SBATCH --time=12:00:00
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gres=gpu:h100:4
#SBATCH --mem=120G
#SBATCH --output="FOLDER/runs/qwen3_32b_to_8b/logs/slurm-%j.log"
#SBATCH --open-mode=append
#SBATCH --signal=B:USR2@600
#SBATCH --requeue

trap '' USR2  # until the controller handles it
export SUBMITIT_EXECUTOR=slurm SUBMITIT_LOG_LEVEL=WARNING PYTHONSAFEPATH=1
export HF_HUB_OFFLINE=1  # submit has filled the caches
exec PYTHON -u -m submitit.core._submit FOLDER/runs/qwen3_32b_to_8b/slurm
