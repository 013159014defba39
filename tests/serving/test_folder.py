"""An export loads wherever its base does, and holds all that the base held."""

import json
import stat
from unittest import mock

import pytest
import torch
from peft import IA3Config, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, BitsAndBytesConfig

import longspan
from longspan import Failed, Refused, export
from longspan.models.as_trained import WeightsAsTrained
from longspan.models.lora import add_lora
from longspan.models.saving import WeightWriter
from longspan.options.schema import SftOptions
from tests.commands.test_export import IDS, assert_same
from tests.families import FEATURES, family_model
from tests.helpers import byte_tokenizer, rounded_to_4_bits, stock_model, tiny_model, with_lora, write_jsonl


def tensors_in(folder):
    return {key: x for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}


def read(path):
    return json.loads(path.read_text())


def adapter_for(base, **settings):
    with_lora(stock_model(base), **settings).save_pretrained(base.with_name("adapter"))
    return base.with_name("adapter")


@pytest.mark.parametrize("bits", [4, 8])
def test_a_base_that_is_stored_quantised_is_exported_unquantised(model_folder, train, tmp_path, bits):
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    packing = BitsAndBytesConfig(**nf4 if bits == 4 else {"load_in_8bit": True})
    stock_model(model_folder, quantization_config=packing, device_map="cpu").save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    folder = export(adapters=(checkpoint := train(model=tmp_path)))
    base = (
        rounded_to_4_bits(stock_model(model_folder))
        if bits == 4
        else stock_model(tmp_path, device_map="cpu").dequantize()
    )
    unquantised = PeftModel.from_pretrained(stock_model(model_folder), checkpoint).cpu()
    assert_same(stock_model(folder), PeftModel.from_pretrained(base, checkpoint).cpu(), unquantised)
    assert tensors_in(folder).keys() == tensors_in(model_folder).keys()
    assert "quantization_config" not in read(folder / "config.json")


def test_a_quantisation_that_cannot_be_undone_is_refused(tmp_path):
    tiny_model().save_pretrained(base := tmp_path / "base")
    adapter = adapter_for(base)
    (base / "config.json").write_text(
        json.dumps(read(base / "config.json") | {"quantization_config": {"quant_method": "compressed-tensors"}})
    )
    with pytest.raises(Refused, match="Cannot dequantise the compressed-tensors weights"):
        export(adapters=adapter)


def test_rope_and_the_tokenizer_are_also_in_the_form_of_transformers_4(tmp_path):
    rope = {"full_attention": {"rope_type": "default", "rope_theta": 7e3}}
    rope["sliding_attention"] = {"rope_type": "default", "rope_theta": 50.0}
    family_model("gemma3_text", vocab_size=260, rope_parameters=rope).save_pretrained(base := tmp_path / "base")
    (tokenizer := byte_tokenizer()).add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
    tokenizer.save_pretrained(base)
    for name in ("tokenizer.model", "LICENSE.txt", "optimizer.pt"):
        (base / name).write_text(name)
    folder = export(adapters=adapter_for(base), rope_scaling="linear", max_model_len=1024)
    config, settings = read(folder / "config.json"), read(folder / "tokenizer_config.json")
    assert (config["rope_theta"], config["rope_local_base_freq"]) == (7e3, 50)
    assert config["rope_scaling"] == {"rope_type": "linear", "type": "linear", "factor": 2}
    assert (settings["tokenizer_class"], settings["add_bos_token"]) == ("PreTrainedTokenizerFast", True)
    assert "extra_special_tokens" not in settings
    assert AutoTokenizer.from_pretrained(folder).extra_special_tokens == ["<|im_start|>"]
    assert [(folder / x).exists() for x in ("tokenizer.model", "LICENSE.txt", "optimizer.pt")] == [True, True, False]
    assert len({stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}) == 1


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.slow
def test_tensors_that_transformers_does_not_load_are_carried_over(train, tmp_path, tuner):
    family_model("qwen3_5").save_pretrained(base := tmp_path / "base")
    extra = {"mtp.fc.weight": torch.randn(32, 64), "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.randn(4, 32)}
    stored = {key: x.clone() for key, x in tensors_in(base).items()} | extra
    save_file(stored, base / "model.safetensors", {"format": "pt"})
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": IDS[0, :8].tolist()}])
    folders = [checkpoint := train(model=base, dataset=rows, tuner_type=tuner, max_steps=1, engine="stock")]
    if tuner == "full":
        (base / "model.safetensors").unlink()
        folders.append(longspan.sft(resume_from_checkpoint=checkpoint, max_steps=2).checkpoint)
    for folder in [*folders[tuner == "lora" :], export(adapters=checkpoint)]:
        found = tensors_in(folder)
        assert found.keys() == stored.keys() == read(folder / "model.safetensors.index.json")["weight_map"].keys()
        assert all(torch.equal(found[key], x) for key, x in extra.items())
        assert not AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_stock_adapter_is_exported_in_its_bases_dtype_and_rounded_once(tmp_path, is_declared):
    tiny_model().bfloat16().save_pretrained(base := tmp_path / "base")
    if not is_declared:
        (base / "config.json").write_text(json.dumps(read(base / "config.json") | {"dtype": None}))
    folder = export(adapters=(adapter := adapter_for(base)))
    wanted = PeftModel.from_pretrained(stock_model(base), adapter).cpu().merge_and_unload().state_dict()
    assert all(torch.equal(x, wanted[key].bfloat16()) for key, x in tensors_in(folder).items())
    assert {x.dtype for x in tensors_in(folder).values()} == {torch.bfloat16}
    assert read(folder / "config.json")["torch_dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"init_lora_weights": "pissa"}),
        ("llama", IA3Config(target_modules=["v_proj", "down_proj"], init_ia3_weights=False)),
        ("qwen2", {"bias": "all", "use_dora": True, "modules_to_save": ["mlp"], "target_modules": ["q_proj"]}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("gemma3", {"target_modules": ["q_proj", "up_proj"]}),
    ],
    ids=["pissa", "ia3", "biases", "experts", "renamed keys"],
)
def test_a_sharded_base_merges_as_in_stock_peft_and_keeps_its_keys(tmp_path, family, settings):
    (plain := family_model(family)).save_pretrained(base := tmp_path / "base", max_shard_size="20KB")
    model = type(plain).from_pretrained(base)
    tuned = with_lora(model, **settings) if isinstance(settings, dict) else get_peft_model(model, settings)
    for x in (x for x in tuned.parameters() if x.requires_grad):
        x.data += 0.02 * torch.randn_like(x)
    tuned.save_pretrained(tmp_path / "adapter")
    folder = export(adapters=tmp_path / "adapter")
    assert_same(type(plain).from_pretrained(folder), tuned, plain)
    assert tensors_in(folder).keys() == tensors_in(base).keys()
    assert len(list(folder.glob("*.safetensors"))) > 1


@pytest.mark.parametrize("family", FEATURES)
@pytest.mark.exhaustive
def test_every_family_merges_and_keeps_its_keys(tmp_path, family):
    (plain := family_model(family)).save_pretrained(base := tmp_path / "base")
    tuned = add_lora(type(plain).from_pretrained(base), SftOptions())
    for x in (x for name, x in tuned.named_parameters() if "lora_B" in name):
        x.data.normal_(std=0.05)
    tuned.save_pretrained(tmp_path / "adapter")
    assert_same(type(plain).from_pretrained(folder := export(adapters=tmp_path / "adapter")), tuned, plain)
    assert load_file(folder / "model.safetensors").keys() == tensors_in(base).keys()


def test_a_base_in_pytorchs_own_format_merges(tmp_path):
    (plain := tiny_model(tie_word_embeddings=True)).config.save_pretrained(base := tmp_path / "base")
    torch.save(plain.state_dict(), base / "pytorch_model.bin")
    adapter = adapter_for(base)
    assert_same(
        stock_model(export(adapters=adapter)), PeftModel.from_pretrained(stock_model(base), adapter).cpu(), plain
    )


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.exhaustive
def test_a_model_with_its_own_code_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (plain := tiny_model("llama")).save_pretrained(base := tmp_path / "base")
    adapter = adapter_for(base)
    adapted = PeftModel.from_pretrained(stock_model(base), adapter).cpu()
    (base / "modeling_own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    (base / "config.json").write_text(
        json.dumps(read(base / "config.json") | {"model_type": "own", "auto_map": classes})
    )
    folder = export(adapters=adapter, trust_remote_code=True)
    assert (folder / "modeling_own.py").read_text() == OWN_CODE
    assert_same(stock_model(folder, trust_remote_code=True), adapted, plain)


def test_a_layer_is_written_before_the_one_after_the_next_is_read(tmp_path):
    tiny_model(num_hidden_layers=8).save_pretrained(base := tmp_path / "base", max_shard_size="40KB")
    written, read_one = {}, WeightsAsTrained.read

    def watched(weights, name):
        written[name] = " ".join(key for folder in tmp_path.glob(".partial-*") for key in tensors_in(folder))
        return read_one(weights, name)

    with mock.patch.object(WeightsAsTrained, "read", watched):
        export(adapters=adapter_for(base, target_modules=["q_proj"]))
    assert all(f"layers.{at - 2}." in written[f"model.layers.{at}.self_attn.q_proj.weight"] for at in range(2, 8))


def without_norm(writer, tensors, add=WeightWriter.add):
    add(writer, {name: x for name, x in tensors.items() if name != "model.norm.weight"})


@pytest.mark.parametrize(
    ("target", "fault", "said"),
    [
        ("saving.WeightWriter.add", without_norm, r"not find model\.norm\.weight"),
        ("saving._with_changes", lambda of_base, _: of_base | {"vocab_size": 7}, "vocab_size is read as 7"),
        (
            "heritage.save_tokenizer",
            lambda _, x, __: byte_tokenizer("other").save_pretrained(x),
            "another chat template",
        ),
    ],
    ids=["tensor", "configuration", "tokenizer"],
)
def test_an_export_that_does_not_load_as_written_is_not_kept(train, tmp_path, target, fault, said):
    checkpoint = train()
    with mock.patch(f"longspan.models.{target}", fault), pytest.raises(Failed, match=said):
        export(adapters=checkpoint, output_dir=tmp_path / "merged")
    assert not list(tmp_path.iterdir())
