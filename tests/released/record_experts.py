"""Writes `experts-1.tar.gz`: a QLoRA run on a mixture of experts, by the first release, which left them unquantised.

In a checkout of 526f010, with this file copied in: `python -m record_experts /tmp/experts-1 experts-1.tar.gz`.
"""

import os
import shutil
import sys
import tarfile
from pathlib import Path

import longspan
from tests.helpers import byte_tokenizer, chat, tiny_model, write_jsonl


def main(folder, archive):
    folder.mkdir()
    os.chdir(folder)
    # With AVX-512, bitsandbytes 0.50 misreads a matrix whose rows are not whole blocks of 64.
    sizes = {"vocab_size": 260, "hidden_size": 64, "head_dim": 16, "num_hidden_layers": 1}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    tiny_model("qwen3_moe", **sizes).save_pretrained("model")
    byte_tokenizer().save_pretrained("model")
    write_jsonl(Path("train.jsonl"), [chat("How long?", "Ten days."), chat("Who pays?", "Buyer.")])
    options = {"model": "model", "dataset": ["train.jsonl"], "val_dataset": ["train.jsonl"], "output_dir": "qlora"}
    options |= {"max_steps": 2, "save_steps": 1, "logging_steps": 1, "learning_rate": 0.01, "lora_dropout": 0}
    longspan.sft(**options, tuner_type="qlora", add_version=False, report_to=["none"], lora_rank=2)
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(folder, ".")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute())
