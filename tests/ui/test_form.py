"""The form against the schema, the command line and the Chinese texts."""

import ast
import re
from pathlib import Path

import pytest

from longspan import ui
from longspan.options.read import read_command_line
from longspan.options.resolve import check_values
from longspan.options.schema import SftOptions
from longspan.ui import language
from longspan.ui.jobs.commands import KILLED, Commands
from longspan.ui.jobs.folders import keep_upload, with_upload
from longspan.ui.page import build_page
from longspan.ui.values import SHARE_ROWS, SIZE, as_text, from_fields, from_yaml, numbers, to_fields, to_flags, to_yaml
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
    "learning_rate": 1e-5,
    "tile_size": 512,
    "device_memory": "24GiB",
    SIZE: 3,
}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return build_page(tmp_path_factory.mktemp("ui"), Commands())


def test_every_option_has_a_field(page):
    assert {block.elem_id for block in page.blocks.values()} >= SftOptions.model_fields.keys()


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
    assert from_yaml(tmp_path / "run.yaml") == (OPTIONS, [])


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
    [("max_lenght: 5", "Did you mean --max_length"), ("a: [", "not valid YAML"), ("", "holds no options")],
)
def test_a_bad_yaml_file_is_refused(tmp_path, content, words):
    (tmp_path / "run.yaml").write_text(content)
    with pytest.raises(Refused, match=words):
        from_yaml(tmp_path / "run.yaml")


@pytest.mark.parametrize("text", ["256 512", "256, 512", "256,512", " 256，512, ", "256; 512"])
def test_numbers_may_be_parted_by_commas(text):
    assert numbers(text) == ["256", "512"]
    assert numbers(text.replace("256", "0.25")) == ["0.25", "512"]


@pytest.mark.parametrize("text", ["1,024", "256 16,384", "131,072"])
def test_a_comma_that_may_mark_thousands_is_refused(text):
    with pytest.raises(Refused, match="thousands without a comma"):
        numbers(text)


def test_an_upload_replaces_the_one_with_its_name_or_content_and_overwrites_nothing(tmp_path):
    def keep(name, content):
        (tmp_path / name).write_text(content)
        return keep_upload(tmp_path / "home", str(tmp_path / name))

    first = keep("a.jsonl", "one")
    listed = ["mine/a.jsonl", f"{first}#10"]
    assert with_upload(listed, keep("a.jsonl", "one")) == listed
    for same in (keep("a.jsonl", "mended"), keep("copy.jsonl", "one")):
        assert with_upload(listed, same) == ["mine/a.jsonl", f"{same}#10"]
    assert with_upload(listed, other := keep("b.jsonl", "two")) == [*listed, other]
    assert Path(first).read_text() == "one"


def own_texts():
    """Yield each text that the page passes to `say`, and the first line of each refusal.

    `command.py` is skipped, because its messages go to a terminal.
    """
    folder = Path(ui.__file__).parent
    for path in set(folder.rglob("*.py")) - {folder / "command.py"}:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("say", "Refused"):
                text = node.args[0].values[0] if isinstance(node.args[0], ast.JoinedStr) else node.args[0]
                yield text.value.partition("\n")[0]


def test_the_pages_own_texts_are_in_chinese_too(page):
    texts = {*own_texts(), KILLED, *(text for found in language.wording(page).values() for text in found.values())}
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
