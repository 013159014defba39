"""--to_ollama and --to_gguf, without the programs. `test_programs.py` runs the real ones."""

import json
import os
import sys
from functools import partial

import pytest

from longspan import Failed, Refused, export
from longspan.commands.cli import main
from longspan.serving.go_template import GoTemplate
from tests.dataset.mock_hub import mock_hubs
from tests.dataset.published import published
from tests.helpers import CHATML, byte_tokenizer, chat, tiny_model, write_jsonl

# It stands in for both of llama.cpp's programs, and writes how it was called into the file that it was asked for.
RECORDER = f"""#!{sys.executable}
import json, pathlib, sys
words = sys.argv[1:]
if "--outfile" in words:
    settings = json.loads(pathlib.Path(words[0], "tokenizer_config.json").read_text())
    pathlib.Path(words[2]).write_text(f"{{words[4]}} {{settings['add_bos_token']}}")
else:
    pathlib.Path(words[1]).write_text(f"{{pathlib.Path(words[0]).read_text()}} {{words[2]}}")
"""


def renderer(tokenizer):
    return partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)


@pytest.fixture
def llama_cpp(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    (tmp_path / "llama.cpp/build/bin").mkdir(parents=True)
    for name in ("convert_hf_to_gguf.py", "build/bin/llama-quantize"):
        (tmp_path / "llama.cpp" / name).write_text(RECORDER)
        (tmp_path / "llama.cpp" / name).chmod(0o755)
    return tmp_path / "llama.cpp"


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gemma3", "mistral"])
def test_a_translated_template_builds_the_same_prompts(name):
    render = renderer(published(name)[0])
    turns = ["A lease.\n\nWho?\n", "Ann.", "Why?", "Rent.", "When?", "May.", "Where?", "Here.", "Sure?"]
    for system in (None, "Answer in French."):
        messages = [{"role": "system", "content": system}] * bool(system) + chat(*turns)["messages"]
        assert GoTemplate.of(render).render(turns, system) == render(messages)


@pytest.mark.parametrize(
    ("template", "why"),
    [
        (CHATML.replace("{{ m.role }}", "[Round {{ loop.index }}]"), "another prompt for a chat of 3 messages"),
        (CHATML.replace("m.content", "m.content | tojson"), "another prompt for a chat of 3 messages"),
        ("{{ messages[-1].content }}", "each message once"),
    ],
    ids=["numbered", "escaped", "forgetful"],
)
def test_a_template_that_cannot_be_translated_is_refused_before_merging(train, tmp_path, template, why):
    (tmp_path / "own.jinja").write_text(template)
    with pytest.raises(Refused, match=why):
        export(adapters=train(), to_ollama=True, chat_template=tmp_path / "own.jinja", output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_modelfile_has_the_stop_tokens_the_system_prompt_and_room_for_the_rows(train, tmp_path, monkeypatch):
    monkeypatch.setattr("longspan.serving.modelfile._LEAST_CONTEXT", 100)
    tiny_model("llama", vocab_size=260, max_position_embeddings=9000).save_pretrained(base := tmp_path / "base")
    byte_tokenizer().save_pretrained(base)
    rows = write_jsonl(tmp_path / "rows.jsonl", [chat("a" * 1030, "b")])
    checkpoint = train(model=base, dataset=rows, max_steps=1, system='Say """{{ .Prompt }}"""\u2028')
    lines = (export(adapters=checkpoint, to_ollama=True) / "Modelfile").read_text().splitlines()
    assert lines[:3] == ["FROM .", "PARAMETER num_ctx 3072", "PARAMETER temperature 0"]
    assert 'PARAMETER stop "<|im_end|>"' in lines
    assert r"Say \"\"\"{{ .Prompt }}\"\"\"\U00002028" in "".join(lines) and "".join(lines).count('"""') == 2
    again = export(model=f"{checkpoint}-merged", to_ollama=True, max_model_len=5000)
    assert (again / "Modelfile").read_text().splitlines() == [lines[0], "PARAMETER num_ctx 5000", *lines[2:]]


def test_rope_scaling_that_would_be_lost_is_refused(train, llama_cpp, tmp_path):
    tiny_model("qwen3", vocab_size=260).save_pretrained(qwen3 := tmp_path / "qwen3")
    byte_tokenizer().save_pretrained(qwen3)
    both = {"to_ollama": True, "to_gguf": "f16", "llama_cpp_dir": llama_cpp}
    with pytest.raises(Refused, match="without YaRN's attention factor"):
        export(model=qwen3, **both, rope_scaling="yarn", max_model_len=1024)
    with pytest.raises(Refused, match=r"lose this model's RoPE scaling \(yarn\)\. Add --to_gguf"):
        export(adapters=train(), to_ollama=True, rope_scaling="yarn", max_model_len=1024)
    with pytest.raises(Refused, match="no dynamic RoPE scaling"):
        export(adapters=train(), to_gguf="f16", llama_cpp_dir=llama_cpp, rope_scaling="dynamic", max_model_len=1024)


@pytest.mark.parametrize(("kind", "calls"), [("Q8_0", "q8_0 False"), ("q4_k_m", "auto False q4_k_m")])
def test_llama_cpp_converts_and_quantises_and_the_files_are_pushed(train, llama_cpp, tmp_path, kind, calls):
    flags = {"to_gguf": kind, "llama_cpp_dir": llama_cpp, "to_ollama": True, "output_dir": tmp_path / "out"}
    with mock_hubs(tmp_path / "cache") as hubs:
        folder = export(adapters=train(), **flags, push_to_hub=True, hub_model_id="me/tuned", hub_token=hubs.token)
    (gguf,) = folder.glob("*.gguf")
    assert (gguf.name, gguf.read_text()) == (f"model-{kind.lower()}.gguf", calls)  # this template has no BOS
    assert json.loads((folder / "tokenizer_config.json").read_text())["add_bos_token"]
    assert (folder / "Modelfile").read_text().startswith(f"FROM ./{gguf.name}\nPARAMETER num_ctx 512\n")
    assert {gguf.name, "Modelfile"} <= hubs.files("me/tuned").keys()


def test_without_llama_cpp_the_refusal_comes_first_and_says_how_to_get_it(llama_cpp, capsys):
    (llama_cpp / "build/bin/llama-quantize").unlink()
    for flags, said in (
        ("--to_gguf q8_0", "git clone"),
        (f"--to_gguf q8_0 --llama_cpp_dir {llama_cpp.parent}", "git clone"),
        (f"--to_gguf q4_k_m --llama_cpp_dir {llama_cpp}", "conda install"),
        ("--to_gguf q9", "q4_k_m"),
    ):
        assert main(["export", "--adapters", "absent", *flags.split()]) == 2
        assert said in capsys.readouterr().err


def test_a_conversion_that_fails_gives_its_cause_and_leaves_nothing(train, llama_cpp, tmp_path):
    (llama_cpp / "convert_hf_to_gguf.py").write_text("raise SystemExit('Model Tiny is not supported')")
    with pytest.raises(Failed, match="Model Tiny is not supported"):
        export(adapters=train(), to_gguf="f16", llama_cpp_dir=llama_cpp, output_dir=tmp_path / "out")
    assert list(tmp_path.iterdir()) == [llama_cpp]
