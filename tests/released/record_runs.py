"""Writes `format-1.tar.gz`: run folders, and the web page's list of runs, by the first release's own code.

In a checkout of 526f010, with this file copied in: `python -m record_runs /tmp/format-1 format-1.tar.gz`.
A later format gets an archive of its own, and this one is never written again.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from longspan.ui.runs import Runs

from tests.helpers import byte_tokenizer, chat, tiny_model, write_jsonl

RUNS = {
    "lora": {"system": "Be brief."},
    "full": {"tuner_type": "full"},
    "sharded": {"tuner_type": "full", "shard": "full", "sequence_parallel_size": 2},
}
QUESTION = ["--prompt", "How long?", "--temperature", "0", "--max_new_tokens", "12"]


def main(folder, archive):
    folder.mkdir()
    os.chdir(folder)
    sizes = {"vocab_size": 260, "hidden_size": 16, "intermediate_size": 16, "head_dim": 4}
    tiny_model("llama", **sizes, tie_word_embeddings=True).save_pretrained("model")
    byte_tokenizer().save_pretrained("model")
    write_jsonl(Path("train.jsonl"), [chat("Clause. " * 3 * x + "How long?", f"{10**x} days.") for x in range(5)])
    options = {"model": "model", "dataset": ["train.jsonl"], "add_version": False, "report_to": ["none"]}
    options |= {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "gradient_accumulation_steps": 2}
    options |= {"tile_size": 32, "learning_rate": 0.01}
    replies = {}
    for name, changes in RUNS.items():
        tuning = changes if "tuner_type" in changes else changes | {"lora_dropout": 0}
        run = Runs(folder / "ui/runs").start(options | tuning | {"output_dir": name})
        while run.is_alive():
            time.sleep(0.2)
        assert run.state() == "finished", run.log()
        ask = [sys.executable, "-m", "longspan", "infer", "--adapters", f"{name}/checkpoint-2", *QUESTION]
        replies[name] = subprocess.run(ask, capture_output=True, text=True, check=True).stdout
    Path("replies.json").write_text(json.dumps(replies))
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(folder, ".")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute())
