"""An adapter, its checkpoint and its export are prompted as they were trained, through any chain of commands."""

import random
import shutil

import pytest
import torch
from transformers import AutoTokenizer

import longspan
from tests.helpers import CHATML, byte_tokenizer, chat, read_log, stock_model, tiny_model, write_jsonl

THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
OWN = "\n" + CHATML.replace("<|im_start|>", "<|im_start|>The ")
SYSTEMS = ["Be brief.", 'Say "%}" or {{ 7 }} \\ #}\n租期\u2028']
ASKED = [("Who pays?", "The tenant."), ("How long?", "90 days.")]
CHATS = [chat(*each) for each in ASKED]
ROWS = {
    "pt": [{"text": " ".join(each)} for each in ASKED],
    "sft": CHATS,
    "rlhf": [{"prompt": question, "chosen": answer, "rejected": "No."} for question, answer in ASKED],
}
QUICK = {"max_steps": 1, "learning_rate": 0.02, "report_to": "none", "torch_dtype": "float32", "add_version": False}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinking")
    tiny_model("llama", vocab_size=260, initializer_range=0.1, num_hidden_layers=1).save_pretrained(folder)
    byte_tokenizer(THINKING).save_pretrained(folder)
    return folder


def served_loss(folder):
    """The loss on the replies, computed as a server would, from nothing but the model's folder."""
    model, tokenizer = stock_model(folder), AutoTokenizer.from_pretrained(folder)
    losses = []
    for question, answer in ASKED:
        prompt = tokenizer.apply_chat_template(chat(question)["messages"], add_generation_prompt=True)["input_ids"]
        reply = tokenizer(answer + tokenizer.eos_token, add_special_tokens=False).input_ids
        logits = model(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none").tolist()
    return sum(losses) / len(losses)


def drawn_settings(draw, folder):
    (folder / "own.jinja").write_text(OWN)
    choices = {
        "system": [*SYSTEMS, ""],
        "enable_thinking": [False, True],
        "use_chat_template": [False, True],
        "chat_template": ["plain", folder / "own.jinja"],
    }
    return {name: draw.choice(values) for name, values in choices.items() if draw.random() < 0.35}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x >= 5)) for x in range(60)])
def test_an_export_has_its_adapters_loss_after_any_chain(base, tmp_path, seed):
    draw, start = random.Random(seed), {"model": base}
    for link in range(draw.randint(1, 3)):
        command = draw.choice(list(ROWS))
        settings = drawn_settings(draw, tmp_path)
        if command == "pt":
            settings.pop("use_chat_template", None)
        rows = write_jsonl(tmp_path / f"{link}.jsonl", ROWS[command])
        flags = QUICK | start | settings | {"dataset": rows, "val_dataset": rows, "output_dir": tmp_path / str(link)}
        run = getattr(longspan, command)(**flags)
        (tmp_path / "own.jinja").write_text("edited since")
        if draw.random() < 0.4:
            run = getattr(longspan, command)(resume_from_checkpoint=run.checkpoint, max_steps=2)
        merged = longspan.export(adapters=run.checkpoint)
        start = draw.choice([{"adapters": run.checkpoint}, {"model": merged}])

    logged = read_log(run.output_dir, "eval_loss")[-1]["eval_nll_loss" if command == "rlhf" else "eval_loss"]
    asked = {"val_dataset": ROWS["pt" if command == "pt" else "sft"], "torch_dtype": "float32"}
    for name, model in (("adapters", run.checkpoint), ("model", merged)):
        found = longspan.evaluate(**{name: model}, **asked, output_dir=tmp_path / f"eval-{name}")
        assert found["loss"] == pytest.approx(logged, abs=1e-4), name
    if command != "pt":
        assert served_loss(merged) == pytest.approx(logged, abs=1e-4)
    templates = [(folder / "chat_template.jinja").read_text() for folder in (run.checkpoint, merged)]
    assert templates[0] == templates[1]


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize(
    "settings", [{"use_chat_template": False}, {"enable_thinking": False}, {"system": SYSTEMS[1]}], ids=str
)
def test_an_export_builds_the_trained_prompts_with_no_argument(base, tmp_path, settings, tuner):
    flags = QUICK | settings | {"model": base, "dataset": CHATS, "val_dataset": CHATS, "tuner_type": tuner}
    run = longspan.sft(**flags, output_dir=tmp_path / "run")
    for folder in [longspan.export(adapters=run.checkpoint), *[run.checkpoint] * (tuner == "full")]:
        assert served_loss(folder) == pytest.approx(run.best_metric, abs=1e-4)


def test_a_requests_own_system_prompt_and_switch_outrank_the_runs(base, tmp_path):
    run = longspan.sft(model=base, dataset=CHATS, system="A", enable_thinking=False, output_dir=tmp_path, **QUICK)
    messages, asked = [{"role": "system", "content": "B"}, *CHATS[0]["messages"]], {"tokenize": False}
    found, wanted = (
        AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, enable_thinking=True, **asked)
        for folder in (run.checkpoint, base)
    )
    assert found == wanted
    merged = longspan.export(adapters=run.checkpoint, system="")
    assert '"A"' not in (merged / "chat_template.jinja").read_text()


def test_sft_after_pt_trains_chats_under_the_template_and_pt_keeps_it(base, tmp_path, capsys):
    first = longspan.pt(model=base, dataset=ROWS["pt"], output_dir=tmp_path / "a", **QUICK)
    merged = longspan.export(adapters=first.checkpoint)
    assert AutoTokenizer.from_pretrained(merged).chat_template == THINKING
    asked = {"prompt": "Who", "temperature": 0, "max_new_tokens": 1}
    assert [
        longspan.infer(**x, **asked)["prompt_tokens"] for x in ({"adapters": first.checkpoint}, {"model": merged})
    ] == [4, 4]
    capsys.readouterr()
    second = longspan.sft(adapters=first.checkpoint, dataset=CHATS, output_dir=tmp_path / "b", **QUICK)
    printed = capsys.readouterr().out
    assert "template    from the checkpoint" in printed
    assert "<|im_start|>assistant\\n⟦The tenant." in printed
    assert longspan.infer(adapters=second.checkpoint, **asked)["prompt_tokens"] > 20


def test_a_later_run_uses_the_checkpoints_own_copy_of_a_template(base, tmp_path):
    (path := tmp_path / "own.jinja").write_text(OWN)
    first = longspan.sft(model=base, dataset=CHATS, chat_template=path, output_dir=tmp_path / "a", **QUICK)
    path.write_text(CHATML)
    second = longspan.sft(adapters=first.checkpoint, dataset=CHATS, output_dir=tmp_path / "b", **QUICK)
    assert (second.checkpoint / "chat_template.jinja").read_text() == OWN


def test_the_models_template_can_be_asked_for_again(base, tmp_path):
    first = longspan.sft(model=base, dataset=CHATS, use_chat_template=False, output_dir=tmp_path / "a", **QUICK)
    flags = {"dataset": CHATS, "use_chat_template": True, "output_dir": tmp_path / "b"}
    assert (
        longspan.sft(adapters=first.checkpoint, **flags, **QUICK).checkpoint / "chat_template.jinja"
    ).read_text() == THINKING


def test_each_of_a_models_named_templates_gets_the_system_prompt(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model")
    byte_tokenizer({"default": CHATML, "tool_use": OWN}).save_pretrained(folder)
    run = longspan.sft(model=folder, dataset=CHATS, system="Be brief.", output_dir=tmp_path / "run", **QUICK)
    tokenizer = AutoTokenizer.from_pretrained(longspan.export(adapters=run.checkpoint))
    for name in ("default", "tool_use"):
        assert "Be brief." in tokenizer.apply_chat_template(CHATS[0]["messages"], chat_template=name, tokenize=False)
