"""The form against the schema, the command line and the Chinese texts."""

import ast
import json
import re
from pathlib import Path, PurePosixPath

import pytest

from longspan import ui
from longspan.options.read import read_command_line
from longspan.options.resolve import check_values
from longspan.options.schema import SftOptions
from longspan.ui import language
from longspan.ui.jobs.commands import KILLED, Commands
from longspan.ui.jobs.uploads import Upload, Uploads
from longspan.ui.live import read_uploads
from longspan.ui.objective import CHOICES, TASK
from longspan.ui.page import build_page
from longspan.ui.values import SHARE_ROWS, SIZE, as_text, from_fields, from_yaml, to_fields, to_flags, to_yaml
from longspan.utils.errors import Refused
from tests.ui.helpers import HOSTILE

OPTIONS = {
    "model": "my model",
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0},
    "use_hf": False,
    "quant_bits": 8,
    "lora_alpha": 0.5,
    "dataset": ["a b.jsonl", "数据.csv#10"],
    "columns": {"正文": "context"},
    "system": f" {HOSTILE}\n--seed 1 ",
    "max_length": 10**8,
    "packing": True,
    "strict": False,
    TASK: "seq_cls",
    "learning_rate": 1e-5,
    "tile_size": 512,
    "device_memory": "24GiB",
    SIZE: 3,
}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return build_page(tmp_path_factory.mktemp("ui"), Commands())


def test_every_option_has_a_field(page):
    assert {block.elem_id for block in page.blocks.values()} >= SftOptions.model_fields.keys() - {TASK}


def test_each_label_has_the_flag_that_errors_use(page):
    for block in page.blocks.values():
        if block.elem_id in SftOptions.model_fields:
            assert f"--{block.elem_id}" in block.label


def test_an_untouched_form_sets_nothing():
    assert from_fields(to_fields({})) == {}


def test_options_survive_the_form_the_command_line_and_yaml(tmp_path):
    assert from_fields(to_fields(OPTIONS)) == OPTIONS
    assert check_values(read_command_line(to_flags(OPTIONS))) == SftOptions(**OPTIONS)
    (tmp_path / "run.yaml").write_text(to_yaml(OPTIONS), "utf-8")
    assert from_yaml(tmp_path / "run.yaml", "mine.yaml") == (OPTIONS, [])


@pytest.mark.parametrize("text", ["--seed=1", "--help", "-h"])
def test_text_cannot_pass_for_a_flag(text):
    assert text not in (words := to_flags({"system": text}))
    assert read_command_line(words) == {"system": text}
    with pytest.raises(Refused, match="like a flag"):
        to_flags({"dataset": ["a.jsonl", text]})


def test_the_number_of_devices_counts_only_with_its_checkbox():
    fields = to_fields({}) | {SIZE: "4"}
    assert from_fields(fields) == {}
    assert from_fields(fields | {SHARE_ROWS: True}) == {SIZE: 4}
    for size in ("1", ""):
        with pytest.raises(Refused, match="2 devices or more"):
            from_fields(fields | {SHARE_ROWS: True, SIZE: size})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("max_lenght: 5", "Did you mean --max_length"),
        ("a: [", "^mine.yaml is not valid YAML[^/]*$"),
        ("", "holds no options"),
    ],
)
def test_a_bad_yaml_file_is_refused(tmp_path, content, words):
    (tmp_path / "run.yaml").write_text(content)
    with pytest.raises(Refused, match=words):
        from_yaml(tmp_path / "run.yaml", "mine.yaml")


@pytest.mark.parametrize("text", ['{"a": "_"}', """'{"a": "_"}'""", """ --columns '{"a": "_"}' """])
def test_a_box_takes_the_advice_of_a_message_as_it_is_written(text):
    assert from_fields(to_fields({}) | {"columns": text}) == {"columns": {"a": "_"}}


@pytest.fixture
def uploads(tmp_path):
    return Uploads(tmp_path / "uploads")


@pytest.fixture
def keep(uploads, tmp_path):
    """Upload files, given by their names and contents."""

    def keep(files):
        for at, content in enumerate(files.values()):
            (tmp_path / str(at)).write_text(content)
        return uploads.keep([Upload(PurePosixPath(name), tmp_path / str(at)) for at, name in enumerate(files)])

    return keep


def test_an_upload_replaces_the_one_with_its_name_or_content_and_overwrites_nothing(uploads, keep):
    first = keep({"a.jsonl": "one"})
    listed = ["mine/a.jsonl", f"{first}#10"]
    assert uploads.added(listed, keep({"a.jsonl": "one"})) == listed
    for same in (keep({"a.jsonl": "mended"}), keep({"copy.jsonl": "one"})):
        assert uploads.added(listed, same) == ["mine/a.jsonl", f"{same}#10"]
    assert uploads.added(listed, other := keep({"b.jsonl": "two"})) == [*listed, other]
    assert Path(first).read_text() == "one"
    assert keep({"docs/a.txt": "one", "docs/b.txt": "two"}) != keep({"docs/a.txt": "two", "docs/b.txt": "one"})


@pytest.mark.parametrize("names", [[], ["docs/../../out.txt"], ["/out.txt"], [""], ["a/x.txt", "b/x.txt"]])
def test_an_upload_stays_in_its_own_folder(uploads, keep, names):
    with pytest.raises(Refused, match="Nothing was uploaded"):
        keep(dict.fromkeys(names, "text"))
    assert not uploads.folder.exists()


def test_a_data_set_counts_once_but_equal_sheets_of_two_folders_both_count(uploads, keep, tmp_path):
    for name in ("leases", "deeds"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "rows.csv").write_text("rows")
    leases, deeds = (f"{tmp_path}/{name}/rows.csv" for name in ("leases", "deeds"))
    different = [leases, deeds, f"{leases}#5", keep({"new.csv": "news"}), f"{tmp_path}/leases", "a/hub-id"]
    repeats = [keep({"rows.csv": "rows"}), keep({"leases/rows.csv": "rows"}), f"{tmp_path}/deeds/../leases/rows.csv"]
    assert uploads.once_each([repeats[0], *different, *repeats[1:]]) == (different, repeats)


def own_texts():
    """Yield each text that the page passes to `say`, and the first line of each refusal.

    `command.py` is skipped, because its messages go to a terminal.
    """
    folder = Path(ui.__file__).parent
    for path in set(folder.rglob("*.py")) - {folder / "command.py"}:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("say", "Refused"):
                text = node.args[0].values[0] if isinstance(node.args[0], ast.JoinedStr) else node.args[0]
                if isinstance(text, ast.Constant):  # and not another error's message
                    yield text.value.partition("\n")[0]


def test_the_pages_own_texts_are_in_chinese_too(page):
    texts = {*own_texts(), KILLED, *dict(CHOICES)}
    texts |= {*(text for found in language.wording(page).values() for text in found.values())}
    for name, field in SftOptions.model_fields.items():
        texts -= {f"--{name}", language.option_help(name), as_text(field.default)}
    assert {"Failed.", "Start training", "This run is still going.", "Model (--model)"} <= texts
    assert texts - language.chinese().keys() == set()
    for text in texts:
        assert sorted(re.findall("{.*?}", language.translate(text, "zh"))) == sorted(re.findall("{.*?}", text))


def test_an_option_without_chinese_help_shows_the_english(monkeypatch):
    english, book = language.option_help("seed"), dict(language.chinese())
    assert language.translate(english, "zh") == book.pop(english) != english
    monkeypatch.setattr(language, "chinese", lambda: book)
    assert language.translate(english, "zh") == english


def test_an_uploaded_folder_with_a_corrected_file_of_equal_size_is_no_repeat(uploads, tmp_path):
    (typed := tmp_path / "leases").mkdir()
    (typed / "a.txt").write_text("90 days")
    for text, is_repeat in (("90 days", True), ("60 days", False)):
        (copy := tmp_path / "copy").write_text(text)
        kept = uploads.keep([Upload(PurePosixPath("leases/a.txt"), copy)])
        assert uploads.once_each([str(typed), kept])[1] == [kept] * is_repeat


def test_only_gradios_copies_count_as_uploads(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "gradio"))
    assert read_uploads(json.dumps([["a.txt", f"{tmp_path}/gradio/1/upload"]]))
    assert read_uploads(json.dumps([["a.txt", f"{tmp_path}/gradio/../private.txt"]])) is None
