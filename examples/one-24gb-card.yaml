# longspan sft examples/one-24gb-card.yaml --dataset train.jsonl
# The row's activations are offloaded to host memory: `longspan plan` with the same words says how much.
model: Qwen/Qwen2.5-7B-Instruct
dataset: [train.jsonl]
tuner_type: qlora
lora_rank: 64
lora_alpha: 128
max_length: 131072
rope_scaling: yarn
num_train_epochs: 1
save_steps: 10
save_total_limit: 2
