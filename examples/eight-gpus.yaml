# longspan sft examples/eight-gpus.yaml --dataset train.jsonl
# Every weight trains. All 8 GPUs share each row, and each holds an eighth of the weights and the optimizer.
model: Qwen/Qwen2.5-7B-Instruct
dataset: [train.jsonl]
tuner_type: full
max_length: 131072
rope_scaling: yarn
sequence_parallel_size: 8
shard: full
num_train_epochs: 1
save_steps: 20
save_total_limit: 2
