import io
import json
import shutil
from unittest import mock

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

import longspan
from longspan import Refused, infer
from longspan.commands import load as answering
from longspan.commands.cli import main
from longspan.engine.generation.decoder import Decoder
from longspan.utils.text import printable
from tests.dataset.published import published
from tests.helpers import SMOLLM, byte_tokenizer, chat, stock_model, tiny_model, write_jsonl
from tests.ranks import on_ranks

GREEDY = {"temperature": 0, "max_new_tokens": 8, "torch_dtype": "float32"}


def stock_reply(model, *contents, tokenizer=None, count=8):
    tokenizer = tokenizer or byte_tokenizer()
    batch = tokenizer.apply_chat_template(chat(*contents)["messages"], add_generation_prompt=True, return_tensors="pt")
    whole = model.generate(**batch, max_new_tokens=count, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(whole[0, batch["input_ids"].shape[1] :], skip_special_tokens=True)


def adapted(model_folder, checkpoint, **config):
    return PeftModel.from_pretrained(stock_model(model_folder, **config), checkpoint).cpu()


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_question_about_a_file(model_folder, train, tmp_path, capsys):
    checkpoint, text = train(), "Clause 1. Pay in ten days.\n" * 5
    (tmp_path / "contract.md").write_text(text, "utf-16")
    capsys.readouterr()
    flags = f"--file {tmp_path}/contract.md --temperature 0 --max_new_tokens 8 --tile_size 16 --torch_dtype fp32"
    assert main(["infer", "--adapters", str(checkpoint), "--prompt", "How long?", *flags.split()]) == 0
    said, wanted = capsys.readouterr(), stock_reply(adapted(model_folder, checkpoint), f"{text}\n\nHow long?")
    assert wanted != stock_reply(stock_model(model_folder), f"{text}\n\nHow long?")
    assert said.out == printable(wanted) + "\n" and "first token after" in said.err


def test_questions_on_one_document_and_several_replies_are_one_batch(model_folder, tmp_path):
    document, asked = "Clause 1. Pay in ten days. " * 4, ["How long?", "Who pays the rent?", "Why?"]
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"document": document, "questions": asked}])
    with mock.patch.object(Decoder, "read", autospec=True, side_effect=Decoder.read) as read:
        infer(model=model_folder, val_dataset=rows, result_path=tmp_path / "out.jsonl", **GREEDY)
        several = infer(model=model_folder, prompt=document, num_return_sequences=5, **GREEDY | {"temperature": 1})
    stock = stock_model(model_folder)
    wanted = [stock_reply(stock, f"{document}\n\n{question}") for question in asked]
    assert [line["response"] for line in read_lines(tmp_path / "out.jsonl")] == wanted
    assert (read.call_count, len(set(several["responses"]))) == (2, 5)
    with pytest.raises(Refused, match="replies would be the same"):
        infer(model=model_folder, prompt="Hi", num_return_sequences=2, **GREEDY)


def test_a_checkpoint_brings_its_rope_template_and_system_prompt(model_folder, train, tmp_path):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_start|>{% endfor %}"
    (path := tmp_path / "t.jinja").write_text(template + "{% if add_generation_prompt %}[assistant]{% endif %}")
    checkpoint = train(rope_scaling="linear", max_model_len=2048, chat_template=path, system="Be brief.")
    path.unlink()
    with mock.patch.object(answering, "reply", wraps=answering.reply) as spy:
        infer(adapters=checkpoint, prompt="x" * 600, **GREEDY)
    loaded, ids = spy.call_args[0][:2]
    assert byte_tokenizer().decode(ids).startswith("[system]Be brief.<|im_start|>[user]xxx")
    assert loaded.lm.config.rope_parameters["factor"] == 4
    assert byte_tokenizer().convert_tokens_to_ids("<|im_start|>") in loaded.lm.generation_config.eos_token_id


@pytest.mark.parametrize("tuner", ["full", "qlora"])
def test_both_engines_give_one_reply_from_any_checkpoint(train, tuner):
    if tuner == "qlora":
        pytest.importorskip("bitsandbytes")
    checkpoint = train(tuner_type=tuner, learning_rate=1e-3)  # larger steps teach the model to end its reply at once
    tiled, stock = (infer(model=checkpoint, prompt="How long?", engine=x, **GREEDY) for x in ("tiled", "stock"))
    assert tiled["response"] == stock["response"] != ""


def test_a_chat_reuses_the_document(model_folder, tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_text("Clause. " * 30)
    monkeypatch.setattr("sys.stdin", io.StringIO("One?\n\n" + "x" * 500 + "\nTwo?\n/clear\nThree?\n/exit\nFour?\n"))
    replies, reply = [], answering.reply
    with mock.patch.object(answering, "reply", lambda *x, **y: replies.append(reply(*x, **y)) or replies[-1]):
        infer(model=model_folder, file=path, tile_size=16, **GREEDY)
    model, text = stock_model(model_folder), "Clause. " * 30 + "\n\n"
    turns = [[f"{text}One?"], [f"{text}One?", replies[0].response, "Two?"], [f"{text}Three?"]]
    assert [each.response for each in replies] == [stock_reply(model, *each) for each in turns]
    assert [each.reused_tokens > 240 for each in replies] == [False, True, True]


ROWS = [
    {"context": "Pay in ten days.", "question": "When?", "answers": ["Ten days", "10 days"]},
    {"context": "Pay in ten days.", "question": "Who?"},
    chat("One?", "Yes.", "Two?"),
    {"instruction": "Sum up.", "input": "A text.", "output": "Text."},
]
TURNS = [["Pay in ten days.\n\nWhen?"], ["Pay in ten days.\n\nWho?"], ["One?", "Yes.", "Two?"], ["Sum up.\nA text."]]


@pytest.mark.ranks
@pytest.mark.exhaustive
def test_a_data_set_on_one_rank_and_on_two(model_folder, tmp_path):
    others = [{"text": "Once upon"}, {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, -100, 8]}]
    options = {"model": model_folder, "val_dataset": write_jsonl(tmp_path / "rows.jsonl", ROWS + others)} | GREEDY
    infer(result_path=tmp_path / "one.jsonl", **options)
    on_ranks(2, call_infer, options | {"result_path": tmp_path / "two.jsonl", "sequence_parallel_size": 2})
    lines, model = read_lines(tmp_path / "one.jsonl"), stock_model(model_folder)
    assert [line["response"] for line in lines[:4]] == [stock_reply(model, *each) for each in TURNS]
    assert [line["labels"] for line in lines[:5]] == ["Ten days", None, None, "Text.", None]
    assert [line["prompt_tokens"] for line in lines[4:]] == [10, 3]
    assert [line["response"] for line in read_lines(tmp_path / "two.jsonl")] == [line["response"] for line in lines]
    with pytest.raises(Refused, match="already exists"):
        infer(result_path=tmp_path / "one.jsonl", **options)


def call_infer(options):
    return infer(**options)


def test_replies_are_written_as_they_come(model_folder, tmp_path):
    """The first two rows share their document, and so are one batch."""
    calls, reply = iter([answering.LoadedModel.answer_together]), lambda *x: next(calls, stop)(*x)

    def stop(*_):
        raise KeyboardInterrupt

    rows = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    with mock.patch.object(answering.LoadedModel, "answer_together", reply), pytest.raises(KeyboardInterrupt):
        infer(model=model_folder, val_dataset=rows, result_path=tmp_path / "out.jsonl", **GREEDY)
    assert len(read_lines(tmp_path / "out.jsonl")) == 2


def test_sampling_is_transformers_own(model_folder):
    options = {"model": model_folder, "prompt": "Hi", "max_new_tokens": 20, "temperature": 1.5, "top_p": 0.8}
    options |= {"repetition_penalty": 1.3, "torch_dtype": "float32"}
    first, stock, other = (infer(**options | x)["response"] for x in ({}, {"engine": "stock"}, {"seed": 1}))
    assert first == stock != other


def test_the_limit_refuses_a_prompt_and_ends_a_reply(model_folder, tmp_path, capsys):
    with pytest.raises(Refused, match=r"has 619 tokens.*limit of 512.*--rope_scaling"):
        infer(model=model_folder, prompt="x" * 600)
    rows = write_jsonl(tmp_path / "rows.jsonl", [chat("Hi"), chat("x" * 600)])
    with pytest.raises(Refused, match="line 2 has 619 tokens"):
        infer(model=model_folder, val_dataset=rows, result_path=tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()
    found = infer(model=model_folder, prompt="x" * 490, temperature=0)
    assert (found["response_tokens"], found["finish_reason"]) == (3, "length")
    assert "cut at the length limit" in capsys.readouterr().err


def test_what_is_not_the_trained_model_is_refused(model_folder, train, tmp_path):
    checkpoint = shutil.copytree(train(), tmp_path / "run" / "checkpoint-3")
    with pytest.raises(Refused, match="is not a checkpoint"):
        infer(adapters=checkpoint / "training", prompt="Hi")
    other = shutil.copytree(model_folder, tmp_path / "other")
    tiny_model("llama", vocab_size=260, tie_word_embeddings=True).save_pretrained(other)
    arguments = json.loads((checkpoint / "args.json").read_text())
    (checkpoint / "args.json").write_text(json.dumps(arguments | {"model": str(other), "trust_remote_code": True}))
    with pytest.raises(Refused, match="differ from those"):
        infer(adapters=checkpoint, prompt="Hi")
    with mock.patch.object(answering, "reply", wraps=answering.reply) as spy:
        infer(adapters=checkpoint, model=model_folder, prompt="Hi", **GREEDY)
    assert not spy.call_args[0][0].trained.blueprint.options.trust_remote_code
    with (checkpoint / "adapter_model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\1\2\3\4")
    with pytest.raises(Refused, match="has changed since"):
        infer(adapters=checkpoint, prompt="Hi")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"prompt": "Hi", "file": "nowhere.txt"}, "no file nowhere.txt"),
        ({"prompt": "Hi", "val_dataset": "some/rows"}, "its own questions"),
        ({"prompt": "Hi", "result_path": "out.jsonl"}, "Add --val_dataset"),
        ({"prompt": "caf\udce9"}, "not UTF-8"),
        ({"prompt": "Hi", "rope_scaling": {"type": "linear", "factor": "4"}}, "number of 1 or more"),
        ({"prompt": "Hi", "rope_scaling": {"type": "linear", "factor": 2}, "max_model_len": 2000}, "over the 1024"),
        ({"promt": "Hi"}, "Did you mean --prompt"),
    ],
)
def test_bad_flags_are_refused(model_folder, flags, message):
    with pytest.raises(Refused, match=message):
        infer(model=model_folder, **flags)


@pytest.mark.hub
@pytest.mark.exhaustive
def test_real_weights(tmp_path):
    """`make benchmark-infer` does the same for 20 long prompts."""
    prompt = "The licence is for ten years. " * 20 + "How long is the licence?"
    found = infer(model=SMOLLM, prompt=prompt, tile_size=48, **GREEDY)["response"]
    with torch.no_grad():
        assert found == stock_reply(stock_model(SMOLLM), prompt, tokenizer=AutoTokenizer.from_pretrained(SMOLLM))


def test_a_data_set_is_not_answered_without_its_documents_in_silence(model_folder, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"body": "", "question": "Why?"}])
    options = {"model": model_folder, "val_dataset": rows, "result_path": tmp_path / "out.jsonl"} | GREEDY
    with pytest.raises(Refused, match="Did you mean `body`"):
        infer(**options, columns={"bodi": "context"})
    with pytest.raises(Refused, match="an empty `body`"):
        infer(**options, columns={"body": "context"})


@pytest.mark.slow
def test_a_model_tuned_under_glms_template_stops_by_itself(tmp_path):
    """GLM's template has no end-of-reply token. Its stop token is the one that opens the next turn."""
    tokenizer, stops = published("glm4moe")
    tiny_model("llama", vocab_size=len(tokenizer), initializer_range=0.05, eos_token_id=stops).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    rows = write_jsonl(tmp_path / "rows.jsonl", [chat("How long?", "Ten days.")])
    options = {"tuner_type": "full", "max_steps": 60, "learning_rate": 0.02, "report_to": "none"}
    checkpoint = longspan.sft(model=tmp_path, dataset=rows, output_dir=tmp_path / "run", **options).checkpoint
    infer(model=checkpoint, val_dataset=rows, result_path=tmp_path / "out.jsonl", **GREEDY | {"max_new_tokens": 40})
    (found,) = read_lines(tmp_path / "out.jsonl")
    assert (found["response"].endswith("\nTen days."), found["finish_reason"]) == (True, "stop")
