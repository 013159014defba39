"""Fine-tune SmolLM2-135M-Instruct on generated logs, each of several tiles, to answer in the form `FOUND: <place>`.

A few steps teach the form of the answer. They do not make the model better at reading long text.
"""

import json
import random
from pathlib import Path

import torch
from logs import Conversation, make_conversation, write_rows
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import longspan

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path("output/demo")


def answers(adapter: Path, question: Conversation) -> tuple[str, str]:
    """Without and with the adapter, by stock transformers and PEFT."""
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), adapter)
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")

    def answer() -> str:
        tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
        return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)

    with model.disable_adapter():
        before = answer()
    return before, answer()


def main() -> None:
    rng = random.Random(0)
    train, held_out = ([make_conversation(rng) for _ in range(count)] for count in (6, 2))
    run = longspan.sft(
        model=MODEL,
        dataset=[write_rows(FOLDER / "train.jsonl", train)],
        val_dataset=[write_rows(FOLDER / "held_out.jsonl", held_out)],
        tile_size=512,
        num_train_epochs=1,
        gradient_accumulation_steps=1,
        learning_rate=1e-3,
        logging_steps=1,
        eval_on_start=True,
        output_dir=FOLDER,
    )
    log = [json.loads(line) for line in (run.output_dir / "logging.jsonl").read_text().splitlines()]
    first, last = (line["eval_loss"] for line in log if "eval_loss" in line)
    question, expected = held_out[0]
    before, after = answers(run.checkpoint, [question])
    print(f"\nPeak memory while training: {max(line.get('memory_allocated', 0) for line in log):.2f} GiB")
    print(f"Held-out loss:   {first:.3f} before, {last:.3f} after")
    print(f"Expected answer: {expected['content']!r}\nAnswer before:   {before!r}\nAnswer after:    {after!r}")
    print("These few steps teach the form of the answer, and no more than that.")


if __name__ == "__main__":
    main()
