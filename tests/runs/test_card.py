"""The model cards of checkpoints and exports."""

import json
import re
import shutil
from unittest import mock

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import longspan
from longspan.runs.card import Card
from longspan.runs.manifest import find_damage
from tests.commands.test_infer import GREEDY, adapted, read_lines
from tests.helpers import chat, random_ids, write_jsonl


def follow(card, folder, base, monkeypatch):
    """Run the example code in the model card, and return the model that it loads."""
    monkeypatch.chdir(folder)
    exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1].replace("BASE_MODEL_FOLDER", str(base)), names := {})
    return names["model"]


def test_a_card_tells_the_run_and_its_code_loads_the_model(model_folder, tmp_path, monkeypatch):
    name = "`a` <img src=x>\n# [b](c) | *d*.jsonl"
    rows = write_jsonl(tmp_path / name, [chat("How long?", "Ten days."), chat("Who pays?", "Buyer.")])
    options = {"dataset": rows, "val_dataset": [chat("Why?", "So.")], "system": "The code is 4711.", "max_steps": 3}
    options |= {"learning_rate": 0.02, "report_to": "none", "torch_dtype": "float32"}
    checkpoint = longspan.sft(model=model_folder, output_dir=tmp_path / "run", **options).checkpoint
    log, ids = read_lines(checkpoint.parent / "logging.jsonl"), random_ids(1, 9)
    first, *_, last = (line["loss"] for line in log if "loss" in line)
    wanted = adapted(model_folder, checkpoint)(ids).logits
    for folder, library in ((checkpoint, "peft"), (longspan.export(adapters=checkpoint.parent), "transformers")):
        text = (folder / "README.md").read_text("utf-8")
        card = ModelCard(text)
        assert (card.data.library_name, card.data.base_model, card.data.datasets) == (library, None, None)
        assert f"Training loss: {first:.4f} at step 1, {last:.4f} at step 3" in text
        assert f"Validation loss: {log[-1]['eval_loss']:.4f} at step 3" in text
        for part in ("local model `tiny`", "learning_rate: `0.02`", "Steps: 3", "given in Python", "any system prompt"):
            assert part in text
        assert not [x for x in (str(tmp_path.parent), "4711", "More Information Needed") if x in text]
        page = MarkdownIt().render(card.text)
        assert "<li>Data: <code>`a` &lt;img src=x&gt;\\n# [b](c) | *d*.jsonl</code></li>" in page
        torch.testing.assert_close(follow(text, folder, model_folder, monkeypatch).cpu()(ids).logits, wanted)


def test_an_adapter_with_stretched_positions_is_not_loaded_by_peft_alone(model_folder, train, monkeypatch):
    checkpoint = train(rope_scaling="yarn", max_model_len=2048)
    with follow((checkpoint / "README.md").read_text(), checkpoint, model_folder, monkeypatch) as model:
        assert model.limit == 2048


def test_names_on_the_hub_are_metadata_and_another_runs_log_is_not_quoted(train, tmp_path):
    checkpoint = shutil.copytree(train(), tmp_path / "checkpoint-3")
    write_jsonl(tmp_path / "logging.jsonl", [{"global_step": 1, "loss": 9.0}])
    changes = {"model": "one/base", "model_revision": "abc", "rlhf_type": "dpo", "adapters": "/home/me/checkpoint-7"}
    changes |= {"dataset": ["one/set:manuals#50", "/home/me/own.jsonl", r"C:\me\other.jsonl"]}
    (path := checkpoint / "args.json").write_text(json.dumps(json.loads(path.read_text()) | changes))
    card = ModelCard(Card.read(checkpoint).text(True, "AutoModelForCausalLM"))
    assert (card.data.base_model, card.data.datasets, card.data.tags[-1]) == ("one/base", ["one/set"], "dpo")
    assert 'from_pretrained("one/base", revision="abc")' in card.text and "`checkpoint-7`" in card.text
    assert "Data: `one/set:manuals#50`, `own.jsonl`, `other.jsonl`\n" in card.text and "Training loss" not in card.text


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_card_that_fails_costs_no_checkpoint(options, tuner, capsys):
    with mock.patch.object(Card, "text", side_effect=RuntimeError("no ink")):
        checkpoint = longspan.sft(**options | {"max_steps": 1, "tuner_type": tuner}).checkpoint
    assert find_damage(checkpoint) is None and not (checkpoint / "README.md").exists()
    assert "was saved, but has no model card: no ink" in capsys.readouterr().out
    assert longspan.infer(adapters=checkpoint, prompt="Hi", **GREEDY)["response_tokens"]
