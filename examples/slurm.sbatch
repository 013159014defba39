#!/usr/bin/env bash
# sbatch examples/slurm.sbatch --dataset train.jsonl
# 72B, full tuning, on 8 machines of 8 GPUs. The working folder must be one that all of them share.
#SBATCH --job-name=longspan
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Leave time for one step and one checkpoint before the limit.
#SBATCH --signal=TERM@1800
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR NNODES=$SLURM_JOB_NUM_NODES NPROC_PER_NODE=8

# With `auto`, the same script starts the run and, when it is submitted or requeued again, continues it.
srun bash -c 'NODE_RANK=$SLURM_NODEID exec longspan sft "$@"' longspan \
    --model Qwen/Qwen2.5-72B-Instruct --tuner_type full \
    --max_length 131072 --rope_scaling yarn \
    --tp_size 8 --sequence_parallel_size 8 --shard full \
    --output_dir output/72b --add_version false --resume_from_checkpoint auto \
    --save_steps 20 --save_total_limit 2 "$@"
