"""Code bases, repeats, mixes of sources, and rows that are given as objects."""

import json
from collections import Counter

import pytest
from datasets import Dataset, DatasetDict

import longspan
from longspan import Refused
from longspan.commands.cli import main
from longspan.dataset.given import with_rows_saved
from tests.dataset.helpers import END, decoded, trained
from tests.helpers import chat, flags, read_log, write_jsonl


@pytest.fixture
def code_base(tmp_path):
    files = {
        ".gitignore": "*.log\nbuild/\n/top.py\n",
        "README.md": "Read me.\n",
        "top.py": "ignored",
        "src/top.py": "a = 1\r\n",
        "src/.gitignore": "!kept.log\nmade_*.py\n",
        "src/kept.log": "kept",
        "src/made_x.py": "ignored",
        "src/data.jsonl": '{"text": "b"}',
        "src/logo.png": "PNG\0",
        "build/out.py": "ignored",
        "run.log": "ignored",
        ".env": "secret",
        ".git/HEAD": "ignored",
    }
    for name, text in files.items():
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_bytes(text.encode())


def test_a_code_base_is_one_document_without_what_git_ignores(load, code_base):
    data = load(None, file="code", join_files=True)
    joined = 'README.md\nRead me.\n\nsrc/data.jsonl\n{"text": "b"}\n\nsrc/kept.log\nkept\n\nsrc/top.py\na = 1\n'
    assert [trained(row) for row in data.train] == [[f"<s>{joined}{END}"]]
    assert all(name in " ".join(data.notices) for name in (".env", "build", "src/logo.png", "Joined 4 files"))
    assert decoded(load(None, file="code/**/*.py", join_files=True).train[0]) == f"<s>src/top.py\na = 1\n{END}"
    assert "made_x" not in decoded(load(None, file="code/src", join_files=True).train[0])


def test_a_code_base_is_not_taken_for_its_readme(load, code_base, tmp_path):
    (tmp_path / "code/src/data.jsonl").unlink()
    with pytest.raises(Refused, match="--join_files true"):
        load(None, file="code")


def test_an_edited_file_gives_a_new_document(load, code_base, tmp_path):
    load(None, file="code", join_files=True)
    (tmp_path / "code/src/top.py").rename(tmp_path / "code/src/top2.py")
    assert "src/top2.py" in decoded(load(None, file="code", join_files=True).train[0])


def numbered(path, numbers):
    return write_jsonl(path, [{"input_ids": [number, 0]} for number in numbers])


def counts(rows):
    return Counter(int(row.ids[0]) for row in rows)


def test_rows_repeat_evenly(load, tmp_path):
    numbered(tmp_path / "rows.jsonl", range(4))
    assert sorted(counts(load(None, suffix="#10").train).values()) == [2, 2, 3, 3]
    with pytest.raises(Refused, match="would make over"):
        load(None, suffix="#999999999999")


@pytest.mark.parametrize(("strategy", "wanted"), [("first_exhausted", (3, 1)), ("all_exhausted", (60, 20))])
def test_sources_are_mixed_by_weight(load, tmp_path, strategy, wanted):
    sources = [numbered(tmp_path / "few.jsonl", range(3)), numbered(tmp_path / "many.jsonl", range(10, 30))]
    data = load(None, dataset=sources, interleave_prob=[0.75, 0.25], stopping_strategy=strategy)
    found = counts(data.train)
    assert (sum(found[x] for x in range(3)), sum(found[x] for x in range(10, 30))) == wanted
    assert ("leaves out 19 of 20 rows" if strategy == "first_exhausted" else "repeats the 3 rows") in data.notices[0]


def test_each_source_needs_a_weight(options):
    with pytest.raises(Refused, match="--interleave_prob has 2 weights for 1 data set"):
        longspan.sft(**options, interleave_prob=[1, 1])


def test_data_shows_each_source(model_folder, tmp_path, capsys):
    few, many = numbered(tmp_path / "few.jsonl", range(3)), numbered(tmp_path / "many.jsonl", range(20))
    assert main(f"data --model {model_folder} --dataset {few}#6 {many} --json {tmp_path}/out.json".split()) == 0
    sources = json.loads((tmp_path / "out.json").read_text())["sources"]
    assert [(each["rows"], each["tokens"]) for each in sources] == [(6, 12), (20, 40)]
    assert "few.jsonl#6" in capsys.readouterr().out


def test_split_cuts_text_into_rows_and_shortens_a_prompt(load):
    *pieces, talk = load([{"text": "t" * 90}, chat("d" * 90, "Yes.")], max_length=50, truncation_strategy="split").train
    assert "".join(map(decoded, pieces)).count("t") >= 90 and len(pieces) == 2
    assert (len(talk), trained(talk)) == (50, ["Yes." + END])


@pytest.mark.slow
def test_rows_as_objects_train_as_their_file_does(options, tmp_path):
    records = [json.loads(line) for line in options["dataset"].read_text().splitlines()]
    options |= {"max_steps": 2}
    losses = []
    for number, rows in enumerate([options["dataset"], records, Dataset.from_list(records)]):
        run = longspan.sft(**options | {"dataset": rows, "output_dir": tmp_path / str(number)})
        losses.append([line["loss"] for line in read_log(run.output_dir)])
    assert losses[0] == losses[1] == losses[2]
    assert longspan.sft(resume_from_checkpoint=run.checkpoint, max_steps=3).checkpoint.name == "checkpoint-3"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (DatasetDict(train=Dataset.from_list([{"text": "a"}])), "Give one split"),
        (iter([{"text": "a"}]), "cannot be a list_iterator"),
        ([{"text": "a"}, "b"], "Row 2 of `dataset` is a str"),
        ([{"text": b"a"}], "Row 1 .* has a bytes"),
    ],
)
def test_other_objects_are_refused(rows, message):
    with pytest.raises(Refused, match=message):
        with_rows_saved({"dataset": rows})


def test_pt_trains_every_token_and_uses_no_template(options, capsys):
    rows = write_jsonl(options["dataset"], [chat("Ask.", "Yes."), {"text": "Plain."}])
    assert main(["pt", *flags(options | {"dataset": rows, "max_steps": 1})[1:]]) == 0
    assert f"⟦<s>Ask.\\n\\nYes.{END}⟧" in capsys.readouterr().out
    assert json.loads((options["output_dir"] / "args.json").read_text())["loss_scale"] == "all"
