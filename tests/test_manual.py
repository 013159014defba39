"""The manual's jobs work as they are written, and its links lead somewhere."""

import re
import shutil

import pytest

from longspan.commands.cli import main
from tests.helpers import byte_tokenizer, tiny_model
from tests.manual import CHECKOUT, blocks_of, follow
from tests.pictures import write_model

JOBS = sorted(x.stem for x in (CHECKOUT / "docs/jobs").glob("*.md"))
MARKS = {"code-base": [], "several-gpus": [pytest.mark.ranks, pytest.mark.exhaustive]}
PAGES = [*CHECKOUT.glob("*.md"), *(CHECKOUT / "docs").rglob("*.md")]


def save_reader(folder):
    """A tiny model with room for the examples' documents, at one token for each byte."""
    tiny_model("llama", vocab_size=260, initializer_range=0.1, max_position_embeddings=4096).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("job", [pytest.param(x, marks=MARKS.get(x, pytest.mark.exhaustive)) for x in JOBS])
@pytest.mark.slow
def test_a_jobs_commands_run(job, tmp_path, monkeypatch, capsys):
    def longspan(words):
        status, printed = main(words), "".join(capsys.readouterr())
        if "--to_gguf" in words:  # llama.cpp is not cloned here. `make test-serving` has it
            assert status == 2 and "convert_hf_to_gguf.py" in printed
        else:
            assert status == 0, printed

    monkeypatch.chdir(tmp_path)
    shutil.copytree(CHECKOUT / "src/longspan/scores", "src/longspan/scores", ignore=shutil.ignore_patterns("__py*"))
    model = write_model("smolvlm", tmp_path / "tiny") if job == "scanned-pages" else save_reader(tmp_path / "tiny")
    given = follow((CHECKOUT / f"docs/jobs/{job}.md").read_text(), {"MODEL": model}, longspan)
    written = [words[words.index("--output_dir") + 1] for words in given if "--output_dir" in words]
    assert written
    assert all(any((tmp_path / x).rglob("*.safetensors")) for x in written if x != "for-llama")


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_page_and_a_heading_and_the_readme_lists_every_page():
    broken, listed = [], set()
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
            listed |= {target} if page.name == "README.md" else set()
    assert not broken
    assert not set(PAGES) - listed


def test_the_chinese_readme_has_the_same_commands_and_figures():
    def shared(name):
        text = (CHECKOUT / name).read_text()
        code = [re.sub(r" +#.*", "", block) for _, block, _ in blocks_of(text)]
        return code, re.findall(r"^\|.*MiB.*", text, re.MULTILINE), re.findall(r"docs/jobs/[\w-]+", text)

    assert shared("README.zh.md") == shared("README.md")
