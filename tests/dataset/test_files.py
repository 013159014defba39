"""Data files in every format and encoding, and the ways to name a source."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from datetime import datetime
from decimal import Decimal
from importlib.util import find_spec

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from longspan import Refused
from longspan.dataset.sources.find import locate
from tests.dataset.helpers import END, LEASE, decoded, trained, turns
from tests.helpers import write_jsonl

RECORDS = [
    {"context": f"{LEASE}\n\nA, b; c\t| d", "question": "How long?", "answer": "90"},
    {"context": '[1] {"x": 2}', "question": "text", "answer": "007"},
]
WANT = [turns(f"{x['context']}\n\n{x['question']}", x["answer"]) for x in RECORDS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
needs_datasets = pytest.mark.skipif(not find_spec("datasets"), reason="needs datasets and pyarrow")


def table(separator=",", records=RECORDS, **more):
    rows = io.StringIO()
    writer = csv.DictWriter(rows, records[0], delimiter=separator, lineterminator="\n", **more)
    writer.writeheader()
    writer.writerows(records)
    return rows.getvalue()


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("inner/rows.jsonl", content)
        archive.writestr("__MACOSX/rows.jsonl", "junk")
    return buffer.getvalue()


TEXTS = {
    "rows.jsonl": LINES,
    "lines.json": LINES,
    "rows.txt": LINES,
    "rows": LINES,
    "array.json": json.dumps(RECORDS, ensure_ascii=False),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 2, "data": RECORDS}),
    "rows.csv": table(),
    "quoted.CSV": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(";") + ";;\n\n;;\n",
    "typed.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "pipes.csv": table("|"),
    "excel.txt": table("\t"),
    "array.txt": json.dumps(RECORDS, indent=1),
    "rows.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "hinted.csv": "sep=;\n" + table(";"),
    "titled.csv": "Leases, exported today,\nText\n\n" + table(),
    "indexed.csv": table(records=[{"": index} | record for index, record in enumerate(RECORDS)]),
    "joined.csv": table(records=RECORDS[:1]) + "\ufeff" + table(records=RECORDS[1:]),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: text.rstrip("\n").encode("utf-16-be"),
        lambda text: gzip.compress(text.encode()),
    ],
    ids=["utf-8", "windows", "utf-16", "unmarked", "gzip"],
)
def test_every_way_to_save_gives_the_same_rows(load, name, save):
    assert list(map(decoded, load(save(TEXTS[name]), file=name).train)) == WANT


@pytest.mark.parametrize(
    ("name", "pack"),
    [("a.jsonl.gz", gzip.compress), ("a.jsonl.bz2", bz2.compress), ("a.jsonl.xz", lzma.compress), ("a.zip", zipped)],
)
def test_compressed_files_and_cut_ones(load, name, pack):
    assert list(map(decoded, load(pack(LINES.encode()), file=name).train)) == WANT
    with pytest.raises(Refused, match="cut short"):
        load(pack(LINES.encode())[:-20], file=name, strict=False)


@needs_datasets
def test_parquet_arrow_and_zstandard(load, tmp_path):
    import datasets
    import pyarrow

    datasets.Dataset.from_list(RECORDS).to_parquet(tmp_path / "rows.parquet")
    datasets.Dataset.from_list(RECORDS).save_to_disk(tmp_path / "saved")
    (tmp_path / "rows.jsonl.zst").write_bytes(pyarrow.compress(LINES.encode(), "zstd", asbytes=True))
    for name in ("rows.jsonl.zst", "saved", "rows.parquet"):
        rows = load(None, file=name).train
        assert list(map(decoded, rows)) == WANT
    assert rows[1].place.endswith("rows.parquet row 2")
    with pytest.raises(Refused, match=r"Cannot read .*cut\.parquet"):
        load((tmp_path / "rows.parquet").read_bytes()[:-9], file="cut.parquet")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("租期为三年，自四月起算。", "gb18030"), ("Café für 9 €", "cp1252"), ("これは契約です", "shift_jis")],
)
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.txt"])
def test_a_legacy_encoding_is_named_and_then_read_right(load, text, encoding, name):
    content = {"rows.jsonl": f'{{"text": "{text}"}}', "rows.csv": f"text\n{text}"}.get(name, text)
    with pytest.raises(Refused, match=r"not UTF-8.*--dataset_encoding"):
        load(content.encode(encoding), file=name)
    for saved in (encoding, "utf-8"):  # the flag leaves a Unicode file alone
        (row,) = load(content.encode(saved), file=name, dataset_encoding=encoding).train
        assert decoded(row) == f"<s>{text}{END}"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table() + "only,two\n", "line 6 has 2 cells, and the header has 3"),
        ("a.csv", table() + "one,comma,too,many\n", "line 6 has 4 cells"),
        ("a.csv", table() + 'a,b,"never closed\n', "line 6 is not a whole row"),
        ("a.csv", "text,text\na,b\n", "two columns called 'text'"),
        ("a.json", json.dumps(RECORDS, indent=1)[:-2], r"without its closing \]"),
        ("a.json", '[\n{"text": "a"},\n{"text": oops}]', "line 3 is not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"text": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "limit is 100 levels"),
        ("a.jsonl", json.dumps({"text": "a" * 2000}), "line 1 is over the limit of 1,000 characters"),
        ("a.json", json.dumps([{"text": "a" * 200_000}]), "line 1 is over the limit"),
        ("a.md", "a\n" * 2000, "over the limit"),
        ("a.xlsx", "PK", "is damaged"),
        ("a.bin", "\x7fELF\0\0\0\1", "not UTF-8"),
        ("a.txt", " \n", "no usable rows"),
    ],
    ids=lambda value: value[:30],
)
def test_what_cannot_be_read_is_refused_with_its_place(load, monkeypatch, name, content, message):
    if "over the limit" in message:
        monkeypatch.setattr("longspan.dataset.formats.files.LONGEST_ROW", 1000)
    with pytest.raises(Refused, match=f"{name}.*{message}"):
        load(content.encode(), file=name)


@pytest.mark.parametrize("name", ["big.jsonl", "big.json", "big.csv"])
@pytest.mark.slow
def test_a_30_mb_cell(load, name):
    record = {"text": "short", "notes": "Clause, line.\n" * (30 * 2**20 // 14)}
    content = (
        table(records=[record]) if name.endswith("csv") else json.dumps([record] if name == "big.json" else record)
    )
    assert trained(load(content.encode(), file=name, ignore_unused_text=True).train[0]) == [f"<s>short{END}"]


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\0\ufeff"), min_size=1).filter(str.strip)


@settings(max_examples=60)
@given(
    records=st.lists(st.fixed_dictionaries({"question": TEXT, "answer": TEXT}), min_size=1, max_size=3),
    kind=st.integers(0, 4),
)
def test_reading_then_decoding_returns_the_text(load, records, kind):
    lines = "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    files = [
        ("a.jsonl", lines),
        ("a.json", json.dumps(records)),
        *((f"a.{x}sv", table(separator, records)) for x, separator in ("c,", "c;", "t\t")),
    ]
    name, content = files[kind]
    rows = load(content.encode(), file=name).train
    assert [decoded(row) for row in rows] == [turns(x["question"], x["answer"]) for x in records]
    assert [trained(row) for row in rows] == [[x["answer"] + END] for x in records]


def texts(rows):
    return [decoded(row).removeprefix("<s>").removesuffix(END) for row in rows]


def test_folders_patterns_and_documents(load, tmp_path, monkeypatch):
    names = {"a.txt": "One.\r\n\r\nTwo.", "b/test.md": '{"a": 1}\n# Title', "b/train.py": "pass", ".git/x.txt": "no"}
    for name, text in names.items():
        (tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "docs" / name).write_bytes(text.encode())
    folder = load(None, file="docs")
    assert texts(folder.train) == ["One.\n\nTwo.", names["b/test.md"]]
    assert "1 file" in folder.notices[0]
    assert "train.py" in folder.notices[0]
    monkeypatch.chdir(tmp_path)
    several = load(None, dataset=["docs/**/*.py", "docs/*.txt", "docs#1"]).train
    assert texts(several)[:2] == ["pass", "One.\n\nTwo."]
    assert (len(several), several[0].place) == (3, str(tmp_path / "docs/b/train.py"))
    assert locate("docs/*.txt#2") == f"{tmp_path}/docs/*.txt#2"
    assert texts(load([{"text": "odd"}], file="a[1]:b#2.jsonl").train) == ["odd"]


@pytest.fixture
def data_set(tmp_path):
    """Two subsets, each with two splits."""
    card = "---\nconfigs:\n"
    for subset in ("leases", "manuals"):
        (tmp_path / "set" / subset).mkdir(parents=True)
        card += f"- config_name: {subset}\n  data_files:\n"
        for split in ("train", "test"):
            write_jsonl(tmp_path / "set" / subset / f"{split}.jsonl", [{"text": f"{subset} {split} {x}"} for x in "ab"])
            card += f"  - split: {split}\n    path: {subset}/{split}.jsonl\n"
    (tmp_path / "set/README.md").write_text(card + "---\n")
    return tmp_path / "set"


def test_a_folders_test_split_is_not_trained_on(load, data_set):
    data = load(None, file="set/leases", val_dataset=data_set / "leases")
    assert (texts(data.train)[0], texts(data.validation)[0]) == ("leases train a", "leases test a")
    assert (len(data.train), "not its train split): test.jsonl" in data.notices[0]) == (2, True)


@needs_datasets
def test_a_data_set_through_datasets(load, data_set):
    data = load(None, dataset=[f"{data_set}:manuals", f"{data_set}:leases#1"], val_dataset=f"{data_set}:leases")
    assert [text[:-2] for text in texts(data.train)] == ["manuals train", "manuals train", "leases train"]
    assert texts(data.validation) == ["leases test a", "leases test b"]
    for suffix in ("", ":absent"):
        with pytest.raises(Refused, match=r"leases.*manuals.*:SUBSET"):
            load(None, file="set", suffix=suffix)


@needs_datasets
def test_linked_folders_are_read_if_named_and_splits_of_documents_kept_apart(load, tmp_path):
    for name in ("elsewhere/a.txt", "docs/test/b.txt"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(name[:-4])
    (tmp_path / "docs/train").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/circle").symlink_to(tmp_path / "docs/train")
    with pytest.raises(Refused, match=r"a\.txt is a link to"):  # only the user may reach outside the folder
        load(None, file="docs")
    data = load(None, file="docs/train", val_dataset=tmp_path / "docs")
    assert (texts(data.train), texts(data.validation)) == (["elsewhere/a"], ["docs/test/b"])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_that_does_not_begin_in_ascii(load, encoding):
    assert texts(load("租期: three years".encode(encoding), file="a.txt").train) == ["租期: three years"]


def test_unmarked_utf_16_is_never_read_in_the_wrong_byte_order(load):
    with pytest.raises(Refused, match="not UTF-8"):
        load("一年的租期".encode("utf-16-le"), file="a.txt")


def test_damaged_utf_8_is_not_taken_for_the_legacy_encoding(load):
    with pytest.raises(Refused, match="line 3 is not UTF-8"):
        load(LINES.encode() + b'{"text": "\xe7"}', dataset_encoding="cp1252")


def test_a_table_inside_a_cell_is_not_the_header(load):
    text = "Intro\n| Question | Answer |\n| a | b |"
    assert texts(load(table(records=[{"text": text}]).encode(), file="a.csv").train) == [text]


@needs_datasets
def test_arrow_columns_of_mixed_types_and_a_cache_beside_them(load, tmp_path):
    import datasets

    write_jsonl(tmp_path / "a.jsonl", [{"question": "a", "answer": x} for x in ("90 days.", 4)])
    mixed = datasets.Dataset.from_json(str(tmp_path / "a.jsonl"), cache_dir=str(tmp_path / "cache"))
    mixed.to_parquet(tmp_path / "a.parquet")
    mixed.save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"question": "b"})
    for name in ("a.parquet", "saved"):
        assert [trained(row) for row in load(None, file=name).train] == [["90 days." + END], ["4" + END]]


@pytest.mark.parametrize(
    "names", [("training", "testing"), ("train", "evaluation"), ("trainset", "testset"), ("train", "test", "all")]
)
def test_only_the_training_file_of_a_divided_folder_is_trained_on(load, tmp_path, names):
    (tmp_path / "set").mkdir()
    for name in names:
        write_jsonl(tmp_path / "set" / f"{name}.jsonl", [{"text": name}])
    data = load(None, file="set")
    assert texts(data.train) == [names[0]]
    assert all(name in data.notices[0] for name in names[1:])


def test_dates_and_decimals_in_parquet_are_text(load, tmp_path):
    for value, text in ((datetime(2024, 1, 2), "2024-01-02"), (Decimal("4.50"), "4.50")):
        parquet.write_table(pyarrow.table({"question": ["a"], "answer": [value]}), tmp_path / "a.parquet")
        assert trained(load(None, file="a.parquet").train[0]) == [text + END]


def test_a_tilde_that_names_no_user_is_a_missing_file(load):
    with pytest.raises(Refused, match="does not exist"):
        load(None, dataset="~no-such-user/rows.jsonl")
