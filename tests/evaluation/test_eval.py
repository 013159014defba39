import json
import math
import re
from unittest import mock

import pytest
import torch

import longspan
from longspan import Failed, Refused, evaluate
from longspan.commands.cli import main
from longspan.evaluation import tasks
from longspan.evaluation.reply import Reply
from longspan.models.runner import StockRunner
from tests.helpers import byte_tokenizer, chat, random_ids, read_log, stock_model, write_jsonl
from tests.ranks import on_ranks


def call_eval(options):
    return evaluate(**options)


@pytest.mark.ranks
def test_loss_by_position_is_the_stock_models(model_folder, tmp_path):
    ids = [random_ids(64, seed=1), random_ids(30, seed=2)]
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": row.tolist()} for row in ids])
    model, each = stock_model(model_folder), [[] for _ in range(16)]
    by_row = {}
    for line, row in zip("12", ids, strict=True):
        losses = torch.nn.functional.cross_entropy(model(row[None]).logits[0, :-1], row[1:], reduction="none")
        by_row[line] = (len(losses), pytest.approx(losses.mean().item(), abs=1e-4))
        for position, loss in enumerate(losses.tolist(), 1):
            each[position // 4].append(loss)
    options = {"model": model_folder, "val_dataset": rows, "tile_size": 7, "torch_dtype": "float32"}
    one = evaluate(output_dir=tmp_path / "one", **options)
    two = on_ranks(2, call_eval, options | {"output_dir": tmp_path / "two", "sequence_parallel_size": 2})[0]
    for found in (one, two):
        assert [x["loss"] for x in found["by_position"]] == pytest.approx([sum(x) / len(x) for x in each], abs=1e-4)
        assert found["perplexity"] == pytest.approx(math.exp(sum(map(sum, each)) / 92), rel=1e-4)
        assert {x["source"][-1]: (x["tokens"], x["loss"]) for x in found["by_row"]} == by_row
    assert json.loads((tmp_path / "one" / "eval.json").read_text()) == one
    assert (tmp_path / "one" / "loss_by_position.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_comparing_engines_and_models(train, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "rows.jsonl", [chat("How long?", "Ten days."), chat("Who pays?", "Buyer.")])
    options = {"adapters": train(), "val_dataset": rows, "max_new_tokens": 6, "torch_dtype": "float32", "tile_size": 8}
    stock, base, full = (
        evaluate(compare=other, output_dir=tmp_path / str(index), **options)
        for index, other in enumerate(["stock", "base", train(tuner_type="full")])
    )
    assert stock["agreement"] == 1 and stock["loss"] == pytest.approx(stock["compared"]["loss"], abs=1e-4)
    assert base["agreement"] < 1 and base["loss"] < base["compared"]["loss"] - 0.1
    assert base["differences"]["loss"]["difference"] == pytest.approx(base["loss"] - base["compared"]["loss"])
    assert full["compared"]["model"] == str(train(tuner_type="full")) and full["compared"]["first_token_seconds"] > 0
    assert "same reply" in capsys.readouterr().out


def test_needles_lie_where_they_should_and_are_scored(model_folder, tmp_path, capsys):
    """The stand-in model sees the last 150 tokens."""
    (tmp_path / "own.txt").write_text("Mine, all mine. " * 40)
    prompts = []

    def short_sighted(_, ids, __):
        prompts.append(byte_tokenizer().decode(ids))
        return Reply("".join(re.findall(r"code is \d+", prompts[-1][-150:])), "stop", len(ids), 0, 1, 0.1, None)

    flags = f"--needle_lengths 140 400 --needle_depths 0 0.5 1 --haystack {tmp_path}/own.txt --json {tmp_path}/r.json"
    with mock.patch.object(tasks, "reply", short_sighted):
        assert main(["eval", "--model", str(model_folder), "--output_dir", str(tmp_path / "out"), *flags.split()]) == 0
    needle = json.loads((tmp_path / "r.json").read_text())["needle"]
    assert needle["grid"] == [[1, 0], [1, 0], [1, 1]]
    assert all(0 <= each["length"] - each["prompt_tokens"] < 4 for each in needle["replies"])
    assert [round(x.index("code is") / len(x) * 2) for x in prompts[3:]] == [0, 1, 2] and "all mine" in prompts[0]
    assert (tmp_path / "out" / "needle.png").exists() and "66.7%" in capsys.readouterr().out


def test_generated_needles_run_through_the_model(model_folder, tmp_path):
    found = evaluate(model=model_folder, needle_depths=[0.5], max_new_tokens=2, output_dir=tmp_path)["needle"]
    assert found["lengths"] == [127, 255, 382, 510] and found["accuracy"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tasks": "loss"}, "need data"),
        ({"needle_lengths": [600]}, "over the limit of 512"),
        ({"needle_lengths": [20]}, "Use lengths from"),
        ({"needle_depths": [50]}, "less than or equal to 1"),
        ({"haystack": __file__, "needle_lengths": [90000], "rope_scaling": "yarn", "max_model_len": 99000}, "too few"),
        ({"compare": "base"}, "needs an adapter"),
        ({"compare": "./nowhere"}, "does not exist. Give a folder or a hub id as --compare"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(model_folder, tmp_path, flags, message):
    with pytest.raises(Refused, match=message):
        evaluate(model=model_folder, output_dir=tmp_path / "out", **flags)
    assert not (tmp_path / "out").exists()


def test_a_folder_gives_its_validation_split_and_a_failed_comparison_loses_nothing(model_folder, tmp_path):
    (tmp_path / "rows").mkdir()
    for name, length in (("train", 50), ("validation", 20)):
        write_jsonl(tmp_path / "rows" / f"{name}.jsonl", [{"input_ids": random_ids(length).tolist()}])
    failing = mock.patch.object(StockRunner, "run", side_effect=MemoryError)
    with failing, pytest.raises(Failed, match=r"Out of memory on .* do without the stock engine"):
        evaluate(
            model=model_folder,
            val_dataset=tmp_path / "rows",
            tasks="loss",
            compare="stock",
            output_dir=tmp_path / "out",
        )
    assert json.loads((tmp_path / "out" / "eval.json").read_text())["tokens"] == 19


def test_two_models_get_the_same_rows(model_folder, train, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": random_ids(length).tolist()} for length in (600, 7)])
    options = {"val_dataset": rows, "tasks": "loss", "truncation_strategy": "delete", "output_dir": tmp_path / "out"}
    found = evaluate(adapters=train(rope_scaling="yarn", max_model_len=2048), compare=model_folder, **options)
    assert found["tokens"] == found["compared"]["tokens"] == 6


def test_every_question_is_scored_and_its_document_is_read_once(model_folder, tmp_path):
    document = "Clause. " * 30
    records = [{"document": document, "questions": ["When?", "Who?"], "answers": ["x", "y"]}, chat("a", "b", "c", "d")]
    options = {"model": model_folder, "tasks": "answers", "max_new_tokens": 3, "torch_dtype": "float32"}
    found = evaluate(val_dataset=write_jsonl(tmp_path / "rows.jsonl", records), output_dir=tmp_path / "all", **options)
    replies = found["answers"]["replies"]
    assert [each["answers"] for each in replies] == [["x"], ["y"], ["b"], ["d"]]
    assert replies[0]["reused_tokens"] == 0 and replies[1]["reused_tokens"] > len(document)
    alone = write_jsonl(tmp_path / "alone.jsonl", [chat(f"{document}\n\nWho?", "y")])
    (fresh,) = evaluate(val_dataset=alone, output_dir=tmp_path / "alone", **options)["answers"]["replies"]
    assert fresh["response"] == replies[1]["response"]


def test_each_validation_set_has_its_own_loss(options, tmp_path):
    rows = {"deeds": random_ids(40, seed=1), "wills": random_ids(9, seed=2)}
    sets = [write_jsonl(tmp_path / f"{name}.jsonl", [{"input_ids": ids.tolist()}]) for name, ids in rows.items()]
    run = longspan.sft(**options | {"val_dataset": sets, "max_steps": 1, "tuner_type": "full"})
    (logged,) = read_log(run.output_dir, "eval_loss")
    found = evaluate(model=run.checkpoint, val_dataset=sets, tasks="loss", output_dir=tmp_path / "eval")
    wanted = {name: stock_model(run.checkpoint)(ids[None], labels=ids[None]).loss.item() for name, ids in rows.items()}
    for name, loss in wanted.items():
        assert (logged[f"eval_{name}_loss"], found["by_set"][name]["loss"]) == pytest.approx((loss, loss), abs=1e-4)
    assert logged["eval_loss"] == pytest.approx((39 * wanted["deeds"] + 8 * wanted["wills"]) / 47, abs=1e-4)


def test_a_runs_held_out_rows_are_read_with_its_folder_of_documents(options, tmp_path):
    (media := tmp_path / "far" / "media").mkdir(parents=True)
    (media / "lease.txt").write_text("A lease.")
    (tmp_path / "rows").mkdir()
    rows = write_jsonl(tmp_path / "rows" / "val.jsonl", [{"file": "lease.txt", "question": "Who?", "answer": "Ann"}])
    run = longspan.sft(**options | {"val_dataset": rows, "media_dir": media, "max_steps": 1})
    assert evaluate(adapters=run.checkpoint, output_dir=tmp_path / "eval")["loss"] == pytest.approx(run.best_metric)


@pytest.mark.parametrize("kind", ["dpo", pytest.param("kto", marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_a_preference_runs_held_out_rows_are_measured_by_their_good_replies(options, tmp_path, kind):
    asked = [{"prompt": f"Who has key {at}?"} for at in range(8)]
    pairs = [x | {"chosen": "Ann.", "rejected": "Bob."} for x in asked]
    graded = [x | {"completion": reply, "label": reply == "Ann."} for x in asked for reply in ("Bob.", "Ann.")]
    write_jsonl(options["dataset"], pairs if kind == "dpo" else graded)
    run = longspan.rlhf(**options | {"max_steps": 1}, rlhf_type=kind, split_dataset_ratio=0.25)
    found = evaluate(adapters=run.checkpoint, compare="base", max_new_tokens=2, output_dir=tmp_path / "own")
    replies = found["answers"]["replies"]
    assert [x["answers"] for x in replies] == [["Ann."]] * 2
    assert found["rows_trained_on"] == 0
    plain = write_jsonl(tmp_path / "plain.jsonl", [chat(x["question"], "Ann.") for x in replies])
    same = evaluate(adapters=run.checkpoint, val_dataset=plain, output_dir=tmp_path / "plain")
    assert found["loss"] == pytest.approx(same["loss"])
