import json
import re
import shutil
from functools import partial

import pytest

from longspan import Failed, Refused, evaluate
from longspan.commands.cli import main
from longspan.options.evaluation import EvalOptions
from longspan.scores.metrics import BUILT_IN
from tests.dataset.published import FOLDER
from tests.evaluation.scripted import evaluate_with
from tests.helpers import byte_tokenizer, chat, write_jsonl

FEE = {"document": "The fee is $3700.", "question": "What is the monthly fee?", "answer": "$3700", "topic": "money"}
WHEN = {"question": "When?", "answers": ["Ten days", "a fortnight"]}


@pytest.fixture
def run(model_folder, tmp_path):
    return partial(evaluate_with, folder=tmp_path, model=model_folder)


@pytest.fixture
def roomy(model_folder, tmp_path):
    """The tiny model, with room for the judge's prompt and with think tags that are special tokens."""
    folder = shutil.copytree(model_folder, tmp_path / "roomy")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    (tokenizer := byte_tokenizer()).add_special_tokens({"additional_special_tokens": ["[/THINK]"]})
    tokenizer.save_pretrained(folder)
    return folder


def test_a_right_answer_in_a_sentence_counts_and_so_does_every_accepted_answer(run, capsys):
    rows = [FEE, WHEN, chat("Who?", "The buyer pays"), chat("Why?")]
    found = run(["The monthly fee is $3,700.", "Fortnight.", "a buyer", "No idea"], rows)["answers"]
    assert [row["main_score"] for row in found["replies"]] == [1, 1, 0, None]
    assert found["metrics"] == ["answer_match", "contains", "exact_match", "f1"]
    assert (found["main_metric"], found["main_score"], found["rows_scored"]) == ("answer_match", 2 / 3, 3)
    assert (found["exact_match"], found["f1"]) == (1 / 3, pytest.approx((2 / 5 + 1 + 2 / 3) / 3))
    assert [(x["to"], x["rows"], x["main_score"]) for x in found["by_length"]] == [(32, 2, 0.5), (64, 1, 1)]
    assert re.search(r"answer match \(main score\) +66.7%", capsys.readouterr().out)


def test_each_kind_of_row_gets_the_scores_that_fit_it(run):
    call = {"name": "pay", "arguments": {"sum": 4, "to": "Ann"}}
    rows = [
        {"question": "Where?", "choices": ["Paris", "Rome"], "answer": "B"},
        chat("Where?\nA. Paris\nB. Rome", "A"),
        {"messages": [*chat("Pay.")["messages"], {"role": "assistant", "tool_calls": [{"function": call}]}]},
        {"document": "Minutes.", "summary": "word " * 30},
    ]
    replies = ["It is in Rome.", "A guess: (B)", '{"arguments": {"to": "Ann", "sum": 4}, "name": "pay"}', "word " * 10]
    found = run(replies, rows, chat_template=FOLDER / "qwen2_5.jinja")["answers"]
    mains = [(row["main_metric"], row["main_score"]) for row in found["replies"]]
    assert found["replies"][0]["question"] == "Where?\nA. Paris\nB. Rome"
    assert mains == [("choice", 1), ("choice", 0), ("tool_calls", 1), ("rouge_l", 0.5)]
    assert (found["main_metric"], found["main_score"], found["choice"], found["rouge_l"]) == ("mixed", 0.625, 0.5, 0.5)


def test_reasoning_is_not_taken_for_the_answer(run, roomy):
    replies = ["<think>$3700?</think>$5", "<think>Perhaps $3700", "[THINK]$3700?[/THINK]$5", "$5?</think>\n\n$3700"]
    replies += ["<|channel|>analysis $5?<|end|><|start|>assistant<|channel|>final$3700"]
    found = run(replies, [FEE] * 5, model=roomy)["answers"]["replies"]
    assert [row["answered"] for row in found] == ["$5", "", "$5", "$3700", "$3700"]
    assert [row["main_score"] for row in found] == [0, 0, 0, 1, 1]


def test_functions_get_what_trl_gives_a_reward(run, tmp_path):
    (tmp_path / "beside_mine.py").write_text("HALF = 0.5")
    (tmp_path / "mine.py").write_text(
        "from beside_mine import HALF\n"
        "async def on_topic(topic, **_):\n    return [HALF if each else None for each in topic]"
    )
    calls = []

    def length(prompts, completions, completion_ids, **columns):
        calls.append((prompts, completions, completion_ids, columns))
        return [len(ids) for ids in completion_ids]

    metrics = [length, f"{tmp_path}/mine.py:on_topic", "rouge_l"]
    nested = {"document": FEE["document"], "qas": [{key: FEE[key] for key in ("question", "answer", "topic")}]}
    found = run(["$5", "Soon."], [nested, {"prompt": "When?", "completion": "Soon"}], metrics=metrics)["answers"]
    assert (found["main_metric"], found["main_score"], found["on_topic"], found["rouge_l"]) == ("length", 4.5, 0.5, 0.5)
    assert found["answer_match"] == 0.5 and "on_topic" not in found["replies"][1]
    assert calls[0] == (
        [[{"role": "user", "content": "The fee is $3700.\n\nWhat is the monthly fee?"}]],
        [[{"role": "assistant", "content": "$5"}]],
        [byte_tokenizer().encode("$5<|im_end|>", add_special_tokens=False)],
        {key: [x] for key, x in (FEE | {"prompt": None, "completion": None, "accepted_answers": ["$3700"]}).items()},
    )
    assert calls[1][:2] == (["When?"], ["Soon."])


@pytest.mark.parametrize("bad", [lambda: 1 / 0, lambda: [float("nan")], lambda: [1, 1], lambda: 1.0, lambda: ["1"]])
def test_a_function_that_fails_at_once_stops_the_run(run, bad):
    with pytest.raises(Failed, match=r"The function <lambda> (raised Zero.*test_answers.py line|returned).*line 1"):
        run(["x"], [FEE, WHEN], metrics=lambda **_: bad())


def test_a_function_that_fails_later_loses_no_reply_and_gets_no_mean(run, tmp_path):
    def picky(topic, **_):
        return [len(topic[0])]

    with pytest.raises(Failed, match=r"picky raised TypeError.*line 2.*saved"):
        run(["$3700", "x", "x"], [FEE, WHEN, FEE], metrics=picky)
    saved = json.loads((tmp_path / "out" / "eval.json").read_text())["answers"]
    assert (len(saved["replies"]), saved["answer_match"]) == (3, 1 / 3) and "picky" not in saved
    assert saved["main_metric"] == "answer_match"


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ("rougeL", "Did you mean 'rouge_l'"),
        ("choice", "no row is a multiple-choice question"),
        ("judge", "Add --judge_model"),
        ("missing.py:f", "Cannot find missing.py"),
        ("mine.py:needy_", "Did you mean 'needy'"),
        ("mine.py:needy", "missing a required argument: 'solution'.*columns: document, question"),
        ("mine.py:f1", "Two scores are called f1"),
        ("mine.py:replies", "Rename your function"),
        ("broken.py:f", "raised SyntaxError"),
    ],
)
def test_bad_metrics_are_refused_before_any_reply(run, tmp_path, monkeypatch, metrics, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def needy(solution, **_): ...\nf1 = replies = lambda **_: [1]")
    (tmp_path / "broken.py").write_text("def f(")
    with pytest.raises(Refused, match=message):
        run([], [FEE], metrics=metrics)
    assert not (tmp_path / "out").exists()


def test_the_help_lists_every_score():
    assert [name for name in BUILT_IN if name not in EvalOptions.model_fields["metrics"].description] == []


@pytest.mark.ranks
@pytest.mark.exhaustive
def test_on_two_ranks_a_function_is_called_once_for_each_real_reply(model_folder, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def tokens(completion_ids, **_):\n"
        f"    print('called', file=open({str(tmp_path / 'calls')!r}, 'a'))\n"
        "    return list(map(len, completion_ids))"
    )
    rows = write_jsonl(tmp_path / "rows.jsonl", [FEE, WHEN])
    flags = {"model": model_folder, "val_dataset": rows, "sequence_parallel_size": 2, "max_new_tokens": 3}
    words = [str(word) for name, value in flags.items() for word in (f"--{name}", value)]
    assert main(["eval", *words, "--metrics", f"{tmp_path}/mine.py:tokens", "--output_dir", f"{tmp_path}/out"]) == 0
    assert json.loads((tmp_path / "out" / "eval.json").read_text())["answers"]["tokens"] == 3
    assert (tmp_path / "calls").read_text() == "called\n" * 2
    with pytest.raises(Refused, match=r"FILE\.py:function"):
        evaluate(**flags, metrics=[len], output_dir=tmp_path / "other")


def grading(prompt, trained):
    """The judge accepts a reply that has the last word of an accepted answer, and is lost for words at "Hmm"."""
    if trained.limit == 512:
        return {"monthly": "It costs $3700.", "When?": "In a fortnight.", "Who?": "Ann", "Why?": "Hmm"}[
            re.search(r"monthly|Wh(en|o|y)\?", prompt)[0]
        ]
    answers, reply = re.findall(r"Correct answer: (.*)\nStudent's reply: (.*)", prompt)[-1]
    return "Well" if reply == "Hmm" else "Yes." if any(x.split()[-1] in reply for x in answers.split(" OR ")) else "no"


def test_a_judge_grades_each_reply_and_a_missing_grade_is_not_a_zero(run, roomy, capsys):
    rows = [FEE, WHEN, chat("Who?", "Tom"), chat("Why?", "Rain")]
    found = run(grading, rows, judge_model=roomy, metrics="judge", system="Be brief.")
    assert [row.get("judge") for row in found["answers"]["replies"]] == [1, 1, 0, None]
    assert (found["answers"]["main_metric"], found["answers"]["judge"]) == ("judge", 2 / 3)
    assert found["judge_model"] == str(roomy) and "leaves out 1 row" in capsys.readouterr().err


def test_a_judge_that_accepts_everything_is_refused_before_any_reply(run, roomy):
    with pytest.raises(Refused, match="graded only 4 of 8"):
        run(["Yes"] * 8, [FEE], judge_model=roomy)
