"""Adapters that stock PEFT wrote, for a model that their trainer had changed or had loaded in another way."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer

import longspan
from longspan import Refused
from tests.commands.test_export import IDS, assert_same
from tests.dataset.mock_hub import mock_hubs
from tests.families import family_model
from tests.helpers import byte_tokenizer, chat, read_log, stock_model, tiny_model, with_lora, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding", "ignore:.*tie")
TEMPLATE = (
    "{% for m in messages %}{{ '<ask>' if m.role == 'user' else '<say>' }}{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<say>{% endif %}"
)


def one_step(tmp_path, adapter, rows, **flags):
    """A step so small that the adapter stays as it was. Returns the loss and the checkpoint."""
    rows = write_jsonl(tmp_path / "rows.jsonl", rows)
    flags |= {"max_steps": 1, "learning_rate": 1e-12, "lora_dropout": 0, "report_to": "none", "torch_dtype": "float32"}
    run = longspan.sft(adapters=adapter, dataset=rows, output_dir=tmp_path / "run", **flags)
    return read_log(run.output_dir)[0]["loss"], run.checkpoint


def assert_replies_trains_and_merges(tmp_path, adapter, tuned, base, load=stock_model, **flags):
    ids = torch.cat([IDS[:, :9], torch.tensor([[tuned.get_input_embeddings().weight.shape[0] - 1] * 3])], 1)
    wanted = tuned.eval()(input_ids=ids, labels=ids)
    rows = write_jsonl(tmp_path / "ask.jsonl", [{"input_ids": ids[0].tolist()}])
    longspan.infer(adapters=adapter, val_dataset=rows, max_new_tokens=1, result_path=tmp_path / "replies.jsonl")
    with longspan.load(adapters=adapter, engine="stock", torch_dtype="float32") as loaded:
        model = loaded._loaded.model
        assert torch.allclose(model(input_ids=ids.to(model.device)).logits.cpu(), wanted.logits, atol=1e-4)
    loss, further = one_step(tmp_path, adapter, [{"input_ids": ids[0].tolist()}], **flags)
    assert loss == pytest.approx(wanted.loss.item(), abs=1e-4)
    for name, start in (("first", adapter), ("second", further)):
        merged = load(longspan.export(adapters=start, output_dir=tmp_path / name))
        assert torch.allclose(merged(input_ids=ids).logits, wanted.logits, atol=1e-4)
    assert not torch.allclose(base(input_ids=IDS).logits[..., :90], tuned(input_ids=IDS).logits[..., :90], atol=0.01)


def resized(tmp_path, size, is_tied, **settings):
    tiny_model("llama", tie_word_embeddings=is_tied).save_pretrained(tmp_path / "base")
    (model := stock_model(tmp_path / "base")).resize_token_embeddings(size, mean_resizing=False)
    model.get_input_embeddings().weight.data[-1] += 1
    tuned = with_lora(model, **settings)
    for name, x in tuned.named_parameters():
        if "modules_to_save" in name or "tokens_delta" in name:
            x.data += 0.05 * torch.randn_like(x)
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    return tuned


def rare(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("size", "is_tied", "settings"),
    [
        (101, True, {}),
        (101, False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        rare(101, False, {}),
        rare(97, False, {}),
        rare(101, True, {"modules_to_save": ["embed_tokens"]}),
        rare(101, True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        rare(101, False, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        rare(101, True, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    ],
    ids=str,
)
def test_an_adapter_brings_its_own_embeddings_and_keeps_them(tmp_path, size, is_tied, settings):
    tuned = resized(tmp_path, size, is_tied, **settings)
    assert_replies_trains_and_merges(tmp_path, tmp_path / "adapter", tuned, stock_model(tmp_path / "base"))


@pytest.mark.parametrize(("size", "settings"), [(IDS.max().item() + 1, {}), (101, {"trainable_token_indices": [100]})])
def test_a_smaller_vocabulary_and_trained_rows_merge(tmp_path, size, settings):
    tiny_model("llama", vocab_size=99, tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    (model := stock_model(tmp_path / "base")).resize_token_embeddings(size, mean_resizing=False)
    tuned = with_lora(model, **settings)
    for x in (x for name, x in tuned.named_parameters() if "tokens_delta" in name):
        x.data += 1
    tuned.save_pretrained(tmp_path / "adapter")
    merged = stock_model(longspan.export(adapters=tmp_path / "adapter"))
    assert torch.allclose(merged(input_ids=IDS).logits, tuned.eval()(input_ids=IDS).logits, atol=1e-4)


@pytest.mark.ranks
@pytest.mark.exhaustive
def test_a_resized_adapter_trains_sharded(tmp_path):
    tuned = resized(tmp_path, 101, False)
    flags = {"sequence_parallel_size": 2, "shard": "full"}
    assert_replies_trains_and_merges(tmp_path, tmp_path / "adapter", tuned, stock_model(tmp_path / "base"), **flags)


def test_the_reference_of_a_resized_adapter_needs_the_same_vocabulary(tmp_path):
    resized(tmp_path, 262, True)
    byte_tokenizer().save_pretrained(tmp_path / "adapter")
    with_lora(stock_model(tmp_path / "base")).save_pretrained(tmp_path / "other")
    flags = {"adapters": tmp_path / "adapter", "dataset": [{"prompt": "Q", "chosen": "a", "rejected": "b"}]}
    flags |= {"max_steps": 1, "output_dir": tmp_path / "run", "report_to": "none"}
    with pytest.raises(Refused, match="resizes the vocabulary"):
        longspan.rlhf(**flags, ref_adapters=tmp_path / "other")
    assert read_log(longspan.rlhf(**flags).output_dir)[0]["rewards/margins"] == pytest.approx(0, abs=1e-5)


def test_what_does_not_fit_is_refused_with_its_cause(tmp_path):
    resized(tmp_path, 101, False)
    whole = load_file(file := tmp_path / "adapter/adapter_model.safetensors")
    query = next(key for key in whole if "q_proj.lora_A" in key)
    for tensors, cause in (
        ({key: x for key, x in whole.items() if "lm_head" not in key}, "101 tokens .* not hold the resized lm_head"),
        (whole | {query: torch.zeros(4, 7)}, r"size mismatch for .*q_proj"),
        (whole | {query.replace("layers.0", "layers.9"): whole[query].clone()}, r"unexpected .*layers\.9"),
    ):
        save_file({key: x.clone() for key, x in tensors.items()}, file)
        with pytest.raises(Refused, match=cause):
            longspan.export(adapters=tmp_path / "adapter")


PATTERNS = {"target_modules": r"model\.layers\.\d\..*(q|up)_proj", "alpha_pattern": {r"^model\.layers\.1\..*": 32}}


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3_5", PATTERNS), rare("qwen3_5", {"modules_to_save": ["norm", "lm_head"]}), rare("qwen4_moe", {})],
    ids=str,
)
@pytest.mark.slow
def test_an_adapter_of_the_language_model_alone_loads_into_the_whole_model(tmp_path, family, settings):
    family_model(family).save_pretrained(tmp_path / "base")
    (tuned := with_lora(stock_model(tmp_path / "base"), **settings)).save_pretrained(tmp_path / "adapter")
    assert not any("language_model" in key for key in load_file(tmp_path / "adapter/adapter_model.safetensors"))
    load = AutoModelForImageTextToText.from_pretrained
    assert_replies_trains_and_merges(tmp_path, tmp_path / "adapter", tuned, stock_model(tmp_path / "base"), load)


def test_training_uses_the_adapters_tokenizer_and_template(tmp_path):
    tiny_model("llama", vocab_size=264).save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "base/tokenizer.model").write_bytes(b"the base's vocabulary")
    (tuned := with_lora(stock_model(tmp_path / "base"))).save_pretrained(tmp_path / "adapter")
    (tokenizer := byte_tokenizer(TEMPLATE)).add_tokens(["<ask>", "<say>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    loss, checkpoint = one_step(tmp_path, tmp_path / "adapter", [chat("Hi", "Yes")])
    ids = torch.tensor([tokenizer.encode("<ask>Hi<|im_end|><say>Yes<|im_end|>", add_special_tokens=False)])
    labels = ids.masked_fill(torch.arange(9) < 5, -100)
    assert loss == pytest.approx(tuned(input_ids=ids, labels=labels).loss.item(), abs=1e-4)
    for folder in (checkpoint, longspan.export(adapters=checkpoint)):
        saved = AutoTokenizer.from_pretrained(folder)
        assert (saved.chat_template, saved.get_vocab()) == (TEMPLATE, tokenizer.get_vocab())
        assert not (folder / "tokenizer.model").exists()


def test_an_adapter_comes_from_the_hub(model_folder, train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tuned := with_lora(stock_model(model_folder))).save_pretrained(tmp_path / "adapter")
    files = {path.name: path.read_bytes() for path in (tmp_path / "adapter").iterdir()}
    files["adapter_config.json"] = json.dumps(
        json.loads(files["adapter_config.json"]) | {"base_model_name_or_path": "one/base"}
    ).encode()
    with mock_hubs(tmp_path / "cache") as hubs:
        hubs.push("one/base", {x.name: x.read_bytes() for x in model_folder.iterdir()} | {"LICENSE": b"Terms."})
        hubs.push("one/tuned", files | {"checkpoint-5/adapter_model.safetensors": b"", "model.safetensors": b""})
        folder = longspan.export(adapters="one/tuned")
        assert not [
            x
            for x in hubs.asked
            if "one/tuned" in x and x.endswith(("/model.safetensors", "-5/adapter_model.safetensors"))
        ]
        with pytest.raises(Refused, match="one/absent is not a local file or folder, and the Hugging Face hub has no"):
            longspan.infer(adapters="one/absent", prompt="Hi")
        with pytest.raises(Refused, match="Give it as --model"):
            longspan.infer(adapters="one/base", prompt="Hi")
        _, further = one_step(tmp_path, "one/tuned", [chat("Hi", "Yes")])
        hubs.go_offline()
        assert longspan.infer(adapters="one/tuned", prompt="Hi", max_new_tokens=1)["response_tokens"] == 1
    assert (folder, (folder / "LICENSE").read_text()) == (tmp_path / "tuned-merged", "Terms.")
    for model in (stock_model(folder), PeftModel.from_pretrained(stock_model(model_folder), further).cpu()):
        assert_same(model, tuned, stock_model(model_folder))
