"""TRL's GRPOTrainer on a prepared model: python examples/grpo.py [MODEL]

No layer sees more than a tile. The gradient pass reads a log once for all replies in a batch, so the batch is as large
as `num_generations`. Sampling is transformers' own: it reads the log, and keeps its cache, once for each reply.
"""

import random
import sys

import torch
from datasets import Dataset
from logs import make_record
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import longspan


def names_the_place(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    """A short reply with the right place is best."""
    replies = (messages[0]["content"] for messages in completions)
    return [(place in reply) - len(reply) / 200 for reply, place in zip(replies, answer, strict=True)]


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", output_dir: str = "output/grpo") -> GRPOTrainer:
    rng = random.Random(0)
    rows = [
        {"prompt": [{"role": "user", "content": f"{log['document']}\n\n{each['question']}"}], "answer": each["answer"]}
        for log in (make_record(rng) for _ in range(2))
        for each in log["qas"]
    ]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    settings = GRPOConfig(
        output_dir,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=12,
        max_steps=2,
        learning_rate=1e-4,
        logging_steps=1,
        bf16=False,
        report_to=[],
    )
    trainer = GRPOTrainer(
        longspan.prepare(model, tile_size=256),  # the only change
        reward_funcs=names_the_place,
        args=settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(name),
        peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
