"""Validation measures what training has not seen, and the best checkpoint is the best."""

import json
import re

import pytest

import longspan
from longspan import Refused
from longspan.runs.names import checkpoints_in
from longspan.train.setup import set_up
from tests.helpers import byte_tokenizer, chat, read_log, with_notices, write_jsonl

TOKENIZER = byte_tokenizer()
LAYOUTS = {
    "keys": lambda document, question: {"document": document, "question": question, "answer": "Yes."},
    "long answers": lambda document, question: {"document": document, "question": question, "answer": "Yes. " * 60},
    "messages": lambda document, question: chat(f"{document} {question}", "Yes."),
    "question first": lambda document, question: {"instruction": question, "input": document, "output": "Yes."},
    "in the system prompt": lambda document, question: chat(question, "Yes.") | {"system": document},
}


def on_documents(count, each, layout="keys"):
    return [LAYOUTS[layout](f"Lease {x}. " * 16, f"{x}{y}?") for y in range(each) for x in range(count)]


def leases_in(rows):
    return {re.search(r"Lease \d+", TOKENIZER.decode(row.ids.tolist()))[0] for row in rows}


def steps_saved(run):
    return sorted(int(path.name.partition("-")[2]) for path in checkpoints_in(run))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_split_keeps_each_document_on_one_side(options, layout):
    write_jsonl(options["dataset"], on_documents(5, 4, layout))
    setup, notices = with_notices(set_up, options | {"split_dataset_ratio": 0.2, "group_by_prefix": False})
    assert (len(setup.data.validation), notices) == (4, [])
    assert leases_in(setup.data.train).isdisjoint(leases_in(setup.data.validation))


def test_a_split_keeps_repeated_rows_on_one_side(options):
    write_jsonl(options["dataset"], [chat(f"{x}?", "Yes.") for x in range(10)] * 3)
    data = set_up(options | {"split_dataset_ratio": 0.2}).data
    assert len(data.validation) == 6
    assert {x.ids.tobytes() for x in data.train}.isdisjoint(x.ids.tobytes() for x in data.validation)


@pytest.mark.parametrize("sizes", [(200, 1), (100, 100), (70, 70, 60)], ids=str)
def test_a_long_system_prompt_is_no_document(options, sizes):
    rows = [chat(f"{y}?", "Yes.") | {"system": f"Rule {x}. " * 20} for x, size in enumerate(sizes) for y in range(size)]
    write_jsonl(options["dataset"], rows)
    assert len(set_up(options | {"split_dataset_ratio": 0.1, "group_by_prefix": True}).data.validation) == 20


def test_long_questions_that_recur_do_not_join_the_documents(options):
    asked = [f"Is clause {y} fair? " * 12 for y in range(4)]
    write_jsonl(options["dataset"], [LAYOUTS["keys"](f"Lease {x}. " * 28, y) for x in range(5) for y in asked])
    data = set_up(options | {"split_dataset_ratio": 0.2}).data
    assert leases_in(data.train).isdisjoint(leases_in(data.validation))


def test_a_run_that_saves_only_at_its_end_validates_there(options):
    run = longspan.sft(**options | {"split_dataset_ratio": 0.2, "save_strategy": "no"})
    assert [line["global_step"] for line in read_log(run.output_dir, "eval_loss")] == [4]


@pytest.mark.parametrize("held", ["d", "d/b.jsonl"])
def test_a_folder_is_never_both_sides(options, tmp_path, held):
    (tmp_path / "d").mkdir()
    for name in "ab":
        write_jsonl(tmp_path / f"d/{name}.jsonl", [chat(name, "Yes.")])
    with pytest.raises(Refused, match=r"is in both --dataset .* and --val_dataset"):
        longspan.sft(**options | {"dataset": tmp_path / "d", "val_dataset": tmp_path / held})


def test_named_files_that_overlap_are_counted_at_the_start_and_beside_the_best(options, tmp_path, capsys):
    rows = on_documents(5, 3)
    write_jsonl(options["dataset"], [row for row in rows[:10] if "Lease 4" not in row["document"]])
    held = write_jsonl(tmp_path / "held.jsonl", [rows[0], rows[10], rows[11], rows[14]])
    longspan.sft(**options | {"val_dataset": held, "max_steps": 1})
    said = "Of 4 validation rows, 1 is also in the training data and 3 are about 2 documents that the training data has"
    before, after = capsys.readouterr().out.split("Best checkpoint")
    assert said in before
    assert said in after


def test_the_best_step_is_saved_between_two_checkpoints(options, tmp_path):
    held = write_jsonl(tmp_path / "held.jsonl", [chat("How long?", "z" * 30)])
    run = longspan.sft(**options | {"val_dataset": held, "eval_steps": 1, "max_steps": 8})
    best = min(read_log(run.output_dir, "eval_loss"), key=lambda line: line["eval_loss"])["global_step"]
    assert best < 8
    assert (steps_saved(run.output_dir), run.best_checkpoint.name) == ([best, 8], f"checkpoint-{best}")


@pytest.mark.parametrize("is_in_place", [False, True])
def test_losses_on_other_rows_are_not_compared(options, tmp_path, is_in_place):
    held = write_jsonl(tmp_path / "held.jsonl", [chat("How long?", "10 days.")])
    first = longspan.sft(**options | {"val_dataset": held, "save_steps": 2, "save_total_limit": 1})
    harder = write_jsonl(held if is_in_place else tmp_path / "other.jsonl", [chat("Who?", "§¶#@~|" * 3)])
    run = longspan.sft(resume_from_checkpoint=first.checkpoint, val_dataset=harder, max_steps=8, early_stop_interval=2)
    losses = {line["global_step"]: line["eval_loss"] for line in read_log(run.output_dir, "eval_loss")}
    assert losses[4] < min(losses[6], losses[8])
    assert run.best_metric == min(losses[6], losses[8])
    assert first.best_checkpoint.exists()
    assert longspan.sft(resume_from_checkpoint=run.checkpoint, max_steps=9).best_metric > losses[4]


@pytest.mark.parametrize("change", [{"beta": 5.0}, {"loss_type": "hinge"}], ids=str)
def test_nor_are_those_of_another_objective(options, change):
    write_jsonl(options["dataset"], [{"prompt": f"{x}?", "chosen": "Yes.", "rejected": "No."} for x in range(3)])
    first = longspan.rlhf(**options | {"val_dataset": options["dataset"], "max_steps": 2, "save_total_limit": 1})
    run = longspan.rlhf(resume_from_checkpoint=first.checkpoint, max_steps=4, **change)
    assert (run.best_checkpoint, first.best_checkpoint.exists()) == (run.checkpoint, True)


@pytest.fixture
def split_run(options):
    write_jsonl(options["dataset"], on_documents(5, 2))
    return longspan.sft(**options | {"split_dataset_ratio": 0.2, "max_steps": 1, "system": "Be brief."})


def test_eval_measures_a_runs_own_held_out_rows(split_run, options, tmp_path, capsys):
    found = longspan.evaluate(adapters=split_run.output_dir, output_dir=tmp_path / "a")
    assert found["loss"] == pytest.approx(split_run.best_metric, abs=1e-4)
    assert (found["rows"], found["rows_trained_on"]) == (2, 0)
    assert re.search(r"rows\W+2\W+of them trained on\W+0", capsys.readouterr().out)
    again = {"dataset": options["dataset"], "split_dataset_ratio": 0.2, "tasks": "answers", "max_new_tokens": 1}
    found = longspan.evaluate(adapters=split_run.output_dir, output_dir=tmp_path / "b", **again)
    assert (found["answers"]["rows_scored"], found["rows_trained_on"]) == (2, 0)
    found = longspan.evaluate(adapters=split_run.output_dir, dataset=options["dataset"], output_dir=tmp_path / "c")
    assert (found["rows"], found["rows_trained_on"]) == (10, 8)


def test_eval_does_not_take_other_rows_for_the_held_out_ones(split_run, options, tmp_path):
    write_jsonl(options["dataset"], on_documents(5, 3))
    with pytest.raises(Refused, match=r"has changed since the run.*Give --val_dataset"):
        longspan.evaluate(adapters=split_run.output_dir, output_dir=tmp_path / "a")


def test_a_long_answer_gets_room_for_all_of_it(model_folder, tmp_path):
    rows = [chat("How long?", "x" * 200)]
    found = longspan.evaluate(model=model_folder, val_dataset=rows, tasks="answers", output_dir=tmp_path / "a")
    (reply,) = found["answers"]["replies"]
    assert reply["finish_reason"] == "stop" or reply["response_tokens"] > 200


def test_a_tool_call_is_scored_and_rows_without_answers_are_refused(model_folder, tmp_path):
    (template := tmp_path / "tools.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    call = {"name": "look_up", "arguments": {"clause": 4}}
    asked = chat("Clause 4?")["messages"]
    rows = [{"messages": [*asked, {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}]}]
    flags = {"model": model_folder, "chat_template": template, "tasks": "answers", "max_new_tokens": 2}
    found = longspan.evaluate(val_dataset=rows, output_dir=tmp_path / "a", **flags)["answers"]
    assert (found["rows_scored"], json.loads(found["replies"][0]["answers"][0])) == (1, call)
    with pytest.raises(Refused, match="No row has an answer"):
        longspan.evaluate(val_dataset=[{"text": "A lease."}], output_dir=tmp_path / "b", **flags)
