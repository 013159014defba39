"""A prepared model under DeepSpeed's own engine: torchrun --nproc-per-node 2 examples/with_deepspeed.py MODEL STAGE

Without GPUs, set DS_ACCELERATOR=cpu.
"""

import sys

import deepspeed
import torch
from transformers import AutoModelForCausalLM

import longspan

name, stage = sys.argv[1], int(sys.argv[2])
model = longspan.prepare(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tile_size=128).train()
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), 1e-4), config=config)

ids = torch.randint(100, (1, 400), generator=torch.Generator().manual_seed(engine.global_rank)).to(engine.device)
for step in range(3):
    loss = engine(input_ids=ids, labels=ids).loss
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"step {step + 1}: loss {loss.item():.3f}")
