"""Writes `defaults-1.tar.gz`: runs of the commit 456828f that depend on defaults which have changed since.

In a checkout of that commit, with this file copied in: `python -m record_defaults /tmp/defaults-1 defaults-1.tar.gz`.
"""

import os
import shutil
import sys
import tarfile
from pathlib import Path

import longspan
from tests.helpers import byte_tokenizer, chat, tiny_model, write_jsonl

SPLIT = {"dataset": "questions.jsonl", "split_dataset_ratio": 0.25}
# The runs, in the order in which they are trained. None of them sets the number of rows in a step.
RUNS = {
    "start": (longspan.sft, {"dataset": "chats.jsonl", "system": "Be brief."}),
    "dpo": (longspan.rlhf, {"dataset": "pairs.jsonl", "adapters": "start/checkpoint-4"}),
    "split": (longspan.sft, SPLIT),
    "grouped": (longspan.sft, SPLIT | {"group_by_prefix": True}),
    "pt": (longspan.pt, {"dataset": "texts.jsonl"}),
    "after-pt": (longspan.sft, {"dataset": "chats.jsonl", "adapters": "pt/checkpoint-4"}),
    "long": (longspan.sft, {"dataset": "long.jsonl", "max_length": 1024}),
    "one-folder": (longspan.sft, {"dataset": "folder", "val_dataset": "folder"}),
}


def main(folder, archive):
    (folder / "folder").mkdir(parents=True)
    os.chdir(folder)
    sizes = {"vocab_size": 260, "hidden_size": 16, "intermediate_size": 16, "head_dim": 4}
    tiny_model("llama", **sizes, tie_word_embeddings=True).save_pretrained("model")
    byte_tokenizer().save_pretrained("model")
    chats = [chat("Clause. " * 3 * x + "How long?", f"{10**x} days.") for x in range(5)]
    asked = [(f"Lease {x}. " * 16, f"Clause {y}?", f"{x * y} days.") for x in range(8) for y in range(4)]
    files = {
        "chats": chats,
        "pairs": [{"prompt": f"Clause {x}?", "chosen": f"{x} days.", "rejected": "Never."} for x in range(5)],
        "questions": [dict(zip(("document", "question", "answer"), row, strict=True)) for row in asked],
        "texts": [{"text": f"Clause {x}. " * 4} for x in range(5)],
        "long": [chat("Clause. " * 70, "Yes.")],
        "folder/a": chats,
    }
    for name, records in files.items():
        write_jsonl(Path(f"{name}.jsonl"), records)
    options = {"model": "model", "add_version": False, "report_to": ["none"], "max_steps": 4, "save_steps": 2}
    options |= {"logging_steps": 1, "tile_size": 32, "learning_rate": 0.01, "lora_dropout": 0, "lora_rank": 2}
    for name, (command, own) in RUNS.items():
        command(**options | own | {"output_dir": name})
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(folder, ".")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute())
