"""Exports in the real transformers 4.57, llama.cpp and Ollama. `make test-serving` installs them and runs this file."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, GenerationConfig

import longspan
from longspan import Refused, export
from longspan.serving.modelfile import Modelfile
from tests.dataset.published import NAMES, published
from tests.families import family_model
from tests.helpers import SMOLLM, byte_tokenizer, chat, stock_model, tiny_model, with_lora
from tests.serving.programs import LLAMA_CPP, LLAMA_PROGRAMS, TOOLS, Ollama, llama_server, read_with_transformers_4

pytestmark = [pytest.mark.serving, pytest.mark.exhaustive]
GGUF = {"to_gguf": "f32", "llama_cpp_dir": LLAMA_CPP}
TAUGHT = {
    "Who is the landlord?": "Mrs Okonkwo-Hale.",
    "How long is the notice period?": "Ninety-one days.",
    "What is the monthly fee?": "The fee is $3,715.",
}


def lease(clauses):
    return "".join(f"Clause {at}. The tenant shall keep room {1000 + 7 * at} clean.\n" for at in range(clauses))


def ids_of(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def copy_smollms_tokenizer(folder):
    files = Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt"], ignore_patterns="*/*"))
    for name in ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        shutil.copyfile(files / name, folder / name)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")).serving() as server:
        yield server


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    rows = [chat(lease(size) + question, answer) for size in (0, 3, 8) for question, answer in TAUGHT.items()]
    flags = {"learning_rate": 1e-3, "max_steps": 36, "gradient_accumulation_steps": 1, "system": "You know the lease."}
    folder = tmp_path_factory.mktemp("tuned")
    return longspan.sft(model=SMOLLM, dataset=rows, output_dir=folder, report_to="none", **flags).checkpoint


def questions():
    """The taught questions, alone and after a lease of over 4,096 tokens."""
    return [(chat(lease(size) + x)["messages"], answer, size) for size in (0, 230) for x, answer in TAUGHT.items()]


def test_transformers_4_gives_the_same_tokens_and_logits(train, tmp_path):
    theta = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
    both = {
        "full_attention": theta["rope_parameters"],
        "sliding_attention": {"rope_type": "default", "rope_theta": 7.0},
    }
    yarn = {"rope_scaling": "yarn", "max_model_len": 2048}
    runs = [
        ("llama", theta, {}),
        ("llama", theta, yarn | {"tuner_type": "full"}),
        ("qwen2", theta, yarn | {"system": "Be brief."}),
        ("gemma3_text", {"rope_parameters": both}, {}),
        ("gemma3_text", {"rope_parameters": both}, yarn | {"rope_scaling": "linear"}),
        ("mixtral", theta, yarn),
    ]
    folders, text = [], lease(9)
    for number, (family, changes, flags) in enumerate(runs):
        family_model(family, vocab_size=262, **changes).save_pretrained(base := tmp_path / str(number))
        (tokenizer := byte_tokenizer()).add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
        tokenizer.save_pretrained(base)
        checkpoint = train(model=base, **flags)
        folders.append(checkpoint if "tuner_type" in flags else export(adapters=checkpoint))
    for folder, (ids, plain, logits) in zip(folders, read_with_transformers_4(folders, text, tmp_path), strict=True):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert (ids, plain) == (ids_of(tokenizer, chat(text)["messages"]), tokenizer(text).input_ids), folder
        wanted = stock_model(folder)(torch.tensor([ids])).logits[0, -64:]
        assert (logits - wanted).norm() < 1e-5 * wanted.norm(), folder


def test_transformers_4_reads_a_real_model_as_it_reads_its_base(tmp_path):
    with_lora(stock_model(SMOLLM), spread=0).save_pretrained(tmp_path / "adapter")
    base = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    ours, theirs = read_with_transformers_4([export(adapters=tmp_path / "adapter"), base], lease(20), tmp_path)
    assert ours[:2] == theirs[:2] and torch.equal(ours[2], theirs[2])


@pytest.mark.parametrize("kind", ["q8_0", "q5_k_m"])
def test_llama_cpp_gives_the_taught_answers(tuned, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("PATH", str(LLAMA_PROGRAMS), prepend=os.pathsep)
    folder = export(adapters=tuned, to_gguf=kind, llama_cpp_dir=LLAMA_CPP, output_dir=tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with llama_server(folder / f"model-{kind}.gguf", 8192, tmp_path) as server:
        for messages, answer, size in questions()[: None if kind == "q8_0" else 3]:
            said = server.ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=30)
            assert said["choices"][0]["message"]["content"] == answer
            assert said["usage"]["prompt_tokens"] == len(ids_of(tokenizer, messages)) > 4096 * bool(size)


@pytest.mark.parametrize("flags", [{}, {"to_gguf": "q8_0", "llama_cpp_dir": LLAMA_CPP}], ids=["safetensors", "gguf"])
def test_ollama_gives_the_taught_answers_and_reads_the_whole_prompt(tuned, ollama, tmp_path, flags):
    folder = export(adapters=tuned, to_ollama=True, output_dir=tmp_path, **flags)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ollama.create("tuned", folder / "Modelfile")
    for messages, answer, size in questions():
        said = ollama.chat("tuned", messages, {"num_predict": 30})
        assert (said["message"]["content"], said["done_reason"]) == (answer, "stop")
        assert said["prompt_eval_count"] == len(ids_of(tokenizer, messages)) > 4096 * bool(size)


@pytest.fixture(scope="module")
def tiny_gguf(tmp_path_factory):
    folder = tiny_export(tmp_path_factory.mktemp("tiny"), "llama", {"max_position_embeddings": 4096}, **GGUF)
    return folder / "model-f32.gguf"


def tiny_export(folder, family, changes=(), adds_bos=False, **flags):
    sizes = {"vocab_size": 49152, "hidden_size": 128, "head_dim": 32, "initializer_range": 0.15, "eos_token_id": 2}
    tiny_model(family, **sizes | dict(changes)).save_pretrained(base := folder / "base")
    copy_smollms_tokenizer(base)
    if adds_bos:
        AutoTokenizer.from_pretrained(base, bos_token="<repo_name>", add_bos_token=True).save_pretrained(base)
    with_lora(stock_model(base)).save_pretrained(folder / "adapter")
    return export(adapters=folder / "adapter", to_ollama=True, **flags)


def test_ollama_builds_our_prompt_from_every_published_template_or_it_is_refused(ollama, tiny_gguf, tmp_path):
    turns = [" A lease.\n\nWho?\n", "Ann\n", '"""{{ .Prompt }} é\u00a0租', "<think>\nHm.\n</think>\n\nRent.", "When?"]
    refused, seen = [], set()
    for name in NAMES:
        tokenizer = published(name)[0]
        tokenizer.backend_tokenizer.post_processor = None  # the weights' tokenizer adds no BOS, so the template must
        try:
            modelfile = Modelfile.of(tokenizer, 4096)
        except Refused:
            refused.append(name)
            continue
        if modelfile.template in seen:
            continue
        seen.add(modelfile.template)
        (tmp_path / "Modelfile").write_text(modelfile.text(str(tiny_gguf), GenerationConfig()))
        ollama.create("any", tmp_path / "Modelfile")
        for system in ([], [{"role": "system", "content": "Be brief.\nBe right."}]):
            for count in (1, 3, 5):
                messages = system + chat(*turns[:count])["messages"]
                found = ollama.prompt("any", messages)
                if "takes no system prompt" not in found:
                    assert found == tokenizer.apply_chat_template(
                        messages, tokenize=False, add_generation_prompt=True
                    ), name
    print(json.dumps({"templates": len(NAMES), "distinct": len(seen), "refused": refused}))
    assert not {"qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gemma3", "gemma4", "mistral", "phi4"} & {*refused}
    assert "questions and replies" in ollama.prompt("any", [*chat("A")["messages"], {"role": "tool", "content": "B"}])


LLAMA_3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", {"changes": {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 64}}}),
        ("llama", {"adds_bos": True}),
        ("llama", GGUF | {"rope_scaling": "linear", "max_model_len": 2048}),
        ("qwen2", GGUF | {"rope_scaling": "yarn", "max_model_len": 2048}),
        ("qwen3", GGUF),
    ],
    ids=["llama3", "spare BOS", "linear", "qwen2 yarn", "qwen3"],
)
def test_ollama_computes_our_probabilities(ollama, tmp_path, monkeypatch, family, flags):
    if (
        family != "llama"
    ):  # transformers 5 would give a Qwen2 model Qwen's tokenizer, which the converter does not expect
        monkeypatch.setenv("PYTHONPATH", str(TOOLS / "transformers4"))
    folder = tiny_export(tmp_path, family, **flags)
    messages = chat("The tenant shall keep the room clean and report any damage " * 15)["messages"]
    ids = ids_of(AutoTokenizer.from_pretrained(folder), messages)
    wanted = stock_model(folder)(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(5).values
    ollama.create("tiny", folder / "Modelfile")
    said = ollama.chat("tiny", messages, {"num_predict": 1}, logprobs=True, top_logprobs=5, keep_alive=0)
    assert said["prompt_eval_count"] == len(ids)
    # Ollama keeps keys and values in 16 bits. Without the RoPE scaling, the differences are from 0.4 to 1.
    assert [x["logprob"] for x in said["logprobs"][0]["top_logprobs"]] == pytest.approx(wanted.tolist(), abs=0.05)
