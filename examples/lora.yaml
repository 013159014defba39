# longspan sft examples/lora.yaml --dataset train.jsonl
model: Qwen/Qwen2.5-7B-Instruct
dataset: [train.jsonl]
split_dataset_ratio: 0.02
max_length: 32768
lora_rank: 64
lora_alpha: 128
learning_rate: 1e-4
warmup_ratio: 0.05
num_train_epochs: 1
save_steps: 50
save_total_limit: 2
