"""Runs `eval` with scripted replies in place of a model's."""

from unittest import mock

from longspan import evaluate
from longspan.evaluation import answers
from longspan.evaluation.reply import Reply
from tests.helpers import write_jsonl


def evaluate_with(script, rows, folder, **flags):
    """`script` is the replies in order, or a function that is given the prompt and the model."""
    replies = None if callable(script) else iter(script)

    def reply(loaded, prompt):
        tokenizer = loaded.trained.encoder.tokenizer
        text = next(replies) if replies else script(tokenizer.decode(prompt), loaded.trained)
        ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
        return Reply(loaded.trained.encoder.decode(ids), "stop", len(prompt), 0, len(ids), 0.1, None), ids

    usual = {"val_dataset": write_jsonl(folder / "rows.jsonl", rows), "output_dir": folder / "out", "tasks": "answers"}
    with mock.patch.object(answers, "replies", lambda loaded, prompts, _: [reply(loaded, x.ids) for x in prompts]):
        return evaluate(**usual | flags)
