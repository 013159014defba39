"""`--join_files`: the model's own separators, cuts between files or lines, and validation by file."""

import re

import pytest

import longspan
from tests.dataset.helpers import END, decoded
from tests.helpers import byte_tokenizer

FILES = {f"src/f{x}.py": "".join(f"line({x}, {y})\n" for y in range(3 if x else 30)) for x in range(8)}
PT = {"join_files": True, "use_chat_template": False, "loss_scale": "all"}


@pytest.fixture
def rows_of(load, tmp_path):
    for name, text in FILES.items():
        (path := tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def rows_of(*tokens, **options):
        (tokenizer := byte_tokenizer()).add_tokens(list(tokens))
        data = load(None, tokenizer, file="repo", **PT | options)
        return [[decoded(row, tokenizer) for row in rows] for rows in (data.train, data.validation)]

    return rows_of


@pytest.mark.parametrize(
    ("tokens", "opening"),
    [
        (["<|repo_name|>", "<|file_sep|>"], "<|repo_name|>repo\n"),
        (["<repo_name>", "<file_sep>"], "<repo_name>repo"),
        (["<|file_separator|>"], ""),
    ],
)
def test_a_repository_is_written_with_the_models_own_tokens(rows_of, tokens, opening):
    files = "".join(f"{tokens[-1]}{path}\n{text}" for path, text in FILES.items())
    assert rows_of(*tokens)[0] == [f"<s>{opening}{files}{END}"]


@pytest.mark.parametrize("limit", [26, 60, 130])
def test_pieces_end_with_a_file_or_a_line_and_each_is_under_its_path(rows_of, limit):
    pieces, _ = rows_of("<repo_name>", "<file_sep>", max_length=limit, truncation_strategy="split")
    found = {path: [] for path in FILES}
    for piece in pieces:
        opening, *files = piece.removesuffix(END).split("<file_sep>")
        assert opening == "<s><repo_name>repo" and len(re.sub("<.*?>", "-", piece)) <= limit
        for path, _, text in (file.partition("\n") for file in files):
            found[path].append(text)
    assert {path: "".join(parts) for path, parts in found.items()} == FILES
    assert all(part.endswith("\n") for parts in found.values() for part in parts) == (limit > 26)
    assert (len(found["src/f1.py"]) == 1) == (limit > 26) and (len(pieces) < len(FILES)) == (limit > 60)


def test_whole_files_are_held_out_and_eval_finds_them_again(rows_of, options, tmp_path):
    (training,), (validation,) = rows_of(split_dataset_ratio=0.2)
    sides = [[path for path, text in FILES.items() if f"{path}\n{text}" in side] for side in (training, validation)]
    assert sorted(sides[0] + sides[1]) == sorted(FILES) and len(sides[1]) in (3, 4)
    flags = {"dataset": tmp_path / "repo", "split_dataset_ratio": 0.2, "truncation_strategy": "split", "max_steps": 1}
    run = longspan.sft(**options | PT | flags)
    found = longspan.evaluate(adapters=run.checkpoint, output_dir=tmp_path / "eval")
    assert found["loss"] == pytest.approx(run.best_metric, rel=1e-4)
