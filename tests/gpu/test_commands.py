"""The real commands on their CUDA path."""

import json
import random
import subprocess
import sys

import pytest
from huggingface_hub import snapshot_download
from peft import PeftModel

import longspan
from examples.logs import make_record, write_records
from longspan.commands.cli import main
from tests.families import family_model
from tests.helpers import SMOLLM, byte_tokenizer, chat, flags, read_log, rows_of, stock_model, tiny_model, write_jsonl

pytestmark = pytest.mark.cuda
OFFLOADS = [
    {"offload": "none", "keep_attention": False},
    {"offload": "cpu"},
    {"offload": "disk", "stream_kv": True},
    {"offload": "cpu", "offload_weights": True, "offload_optimizer": True},
    {"tile_size": "auto"},
    {"engine": "stock"},
]
RARELY = [
    pytest.param(x, marks=pytest.mark.exhaustive) for x in ("qwen4_text", "deepseek_v32", "nemotron_h", "falcon_h1")
]


def losses(options, **changes):
    return [line["loss"] for line in read_log(longspan.sft(**options | changes | {"add_version": True}).output_dir)]


def stock_loss(options, model):
    """Over all rows, in fp32 on the CPU."""
    rows = rows_of(options)
    count = sum(int((labels[1:] != -100).sum()) for _, labels in rows)
    return sum(model(ids[None], labels=labels[None], num_items_in_batch=count).loss.item() for ids, labels in rows)


@pytest.fixture
def options(options):
    """Each step has all rows, and no dropout, so that runs can be compared."""
    return options | {"gradient_accumulation_steps": 5, "max_steps": 3, "lora_dropout": 0, "learning_rate": 0.003}


def test_every_offload_follows_the_stock_models_curve_in_fp32(options):
    wanted = losses(options, engine="stock", torch_dtype="float32")
    assert wanted[0] == pytest.approx(stock_loss(options, stock_model(options["model"])), abs=1e-4)
    assert wanted[0] - wanted[2] > 0.3
    for changes in OFFLOADS:
        assert losses(options, **changes) == pytest.approx(wanted, abs=0.03), changes


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("name", "dtype", "kernel"), [("h100", "bfloat16", "flash"), ("t4", "float16", "efficient")], ids=["h100", "t4"]
)
def test_the_defaults_suit_the_card(options, card, capsys, name, dtype, kernel):
    card.reset(name)
    assert main(flags(options)) == 0
    shown, log = capsys.readouterr().out, read_log(options["output_dir"])
    assert f"dtype       {dtype}" in shown and "liger       on" in shown
    assert card.calls[f"{kernel} backward"] > 50 and card.calls["liger_cross_entropy_kernel"] >= 15
    assert [line["loss"] for line in log] == pytest.approx(losses(options, torch_dtype="float32"), abs=0.03)


@pytest.mark.parametrize(
    "changes",
    [{"tuner_type": "qlora", "offload_weights": True}, {"quant_bits": 8}, {"tuner_type": "full", "packing": True}],
    ids=str,
)
def test_other_tuners_follow_the_stock_engine(options, changes):
    options |= {"max_length": 2048}
    stock = {name: value for name, value in changes.items() if name not in ("packing", "offload_weights")}
    assert losses(options, **changes) == pytest.approx(losses(options, engine="stock", **stock), abs=0.05)


@pytest.mark.simulated  # a real GPU's attention adds in no fixed order
@pytest.mark.parametrize("name", ["h100", "t4"])
def test_a_resumed_run_with_dropout_ends_bit_equal(options, card, tmp_path, name):
    card.reset(name)
    whole = longspan.sft(**options | {"lora_dropout": 0.2, "save_steps": 1, "gradient_accumulation_steps": 2})
    resumed = longspan.sft(resume_from_checkpoint=whole.output_dir / "checkpoint-1", output_dir=tmp_path / "resumed")
    first, second = ((x.checkpoint / "adapter_model.safetensors").read_bytes() for x in (whole, resumed))
    assert first == second


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_text", *RARELY])
def test_train_verify_infer_evaluate_and_export(options, tmp_path, capsys, family):
    options["model"] = folder = tmp_path / "model"
    family_model(family, vocab_size=260, initializer_range=0.1).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    # Rounding to bf16 changes which five keys its indexer selects, in the stock model too.
    dtype = ["--torch_dtype", "float32"] if family == "deepseek_v32" else []
    assert main(["verify", "--model", str(folder), "--length", "96", *dtype]) == 0
    write_jsonl(options["dataset"], [chat("How long is the notice period?", "Ten.")])
    taught = {"max_steps": 25, "learning_rate": 0.01, "modules_to_save": "lm_head", "tile_size": "auto"}
    checkpoint = longspan.sft(**options | taught).checkpoint
    adapter = ["--adapters", str(checkpoint), "--tile_size", "16"]

    for more in ([], ["--offload_weights", "true"], ["--offload", "cpu"]):
        capsys.readouterr()
        assert main(["infer", *adapter, "--prompt", "How long is the notice period?", *more]) == 0
        assert capsys.readouterr().out == "Ten.\n"
    wanted = stock_loss(options, PeftModel.from_pretrained(stock_model(folder), checkpoint, torch_device="cpu"))
    assert main(["eval", *adapter, "--dataset", str(options["dataset"]), "--output_dir", str(tmp_path / "eval")]) == 0
    (written,) = tmp_path.glob("eval/**/eval.json")
    assert json.loads(written.read_text())["loss"] == pytest.approx(wanted, abs=0.02)
    assert main(["export", *adapter[:2], "--merge_lora", "true", "--output_dir", str(tmp_path / "merged")]) == 0
    assert stock_loss(options, stock_model(tmp_path / "merged")) == pytest.approx(wanted, abs=0.02)


@pytest.fixture(scope="module")
def smollm():
    return snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns=["*/*"])


@pytest.mark.hub
def test_smollm_learns_from_the_demos_data_with_the_defaults(smollm, tmp_path):
    rng = random.Random(0)
    rows = write_records(tmp_path / "train.jsonl", [make_record(rng) for _ in range(2)])
    words = flags({"model": smollm, "dataset": rows, "output_dir": tmp_path / "run", "add_version": False})
    words += ["--max_steps", "2", "--gradient_accumulation_steps", "8", "--learning_rate", "1e-3"]
    words += ["--group_by_prefix", "true"]
    done = subprocess.run([sys.executable, "-m", "longspan", *words], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "cuda:0" in done.stdout and "note:" not in done.stdout
    first, second = (line["loss"] for line in read_log(tmp_path / "run"))
    assert second < first - 1


@pytest.mark.simulated
def test_verify_reaches_cudnn_by_default_or_says_that_it_did_not(card, tmp_path, capsys):
    model = tiny_model(max_position_embeddings=4096, num_hidden_layers=1, num_attention_heads=6, initializer_range=0.1)
    model.save_pretrained(tmp_path)
    assert longspan.verify(model=tmp_path)["length"] == 4096
    assert card.plans and "too short to test cuDNN" not in capsys.readouterr().out
    card.memory = 3 * 2**29
    assert longspan.verify(model=tmp_path)["length"] == 512
    assert "too short to test cuDNN" in capsys.readouterr().out
