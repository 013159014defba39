"""The form against the schema, the command line and the Chinese texts."""

import ast
import re
from pathlib import Path

import pytest

from longspan import ui
from longspan.errors import Refused
from longspan.options.read import read_command_line
from longspan.options.resolve import check_values
from longspan.options.schema import SftOptions
from longspan.ui import language
from longspan.ui.jobs.commands import Commands
from longspan.ui.page import build_page
from longspan.ui.values import SHARE_ROWS, SIZE, from_fields, from_yaml, to_fields, to_flags, to_yaml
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


def test_an_untouched_form_sets_nothing():
    assert from_fields(to_fields({})) == {}


def test_options_survive_the_form_the_command_line_and_yaml(tmp_path):
    assert from_fields(to_fields(OPTIONS)) == OPTIONS
    assert check_values(read_command_line(to_flags(OPTIONS)))[0] == SftOptions(**OPTIONS)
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


def test_the_pages_own_texts_are_in_chinese_too(page):
    trees = (ast.parse(path.read_text("utf-8")) for path in Path(ui.__file__).parent.glob("*.py"))
    calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    texts = {call.args[0].value for call in calls if getattr(call.func, "id", None) == "say"}
    for block, found in language.wording(page).items():
        if block.elem_id not in SftOptions.model_fields:
            texts |= set(found.values())
    assert {"Failed.", "Start training"} <= texts
    assert texts - language.chinese().keys() == set()
    for text in texts:
        assert sorted(re.findall("{.*?}", language.translate(text, "zh"))) == sorted(re.findall("{.*?}", text))


def test_an_option_without_chinese_help_shows_the_english(monkeypatch):
    english, book = language.option_help("seed"), dict(language.chinese())
    assert language.translate(english, "zh") == book.pop(english) != english
    monkeypatch.setattr(language, "chinese", lambda: book)
    assert language.translate(english, "zh") == english
