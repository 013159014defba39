"""QLoRA, 8-bit AdamW and GaLore, run for real."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft import PeftModel, prepare_model_for_kbit_training
from safetensors.torch import load_file
from transformers import BitsAndBytesConfig

import longspan
from longspan import Refused
from longspan.engine.hf.quantised import bits_of
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.trace import footprint
from longspan.models.quantise import packed_size
from longspan.options.schema import SftOptions
from longspan.utils.swap import swapped
from tests.engine.test_offload import with_a_host
from tests.helpers import (
    assert_match,
    byte_tokenizer,
    random_ids,
    read_log,
    reference,
    relative_error,
    rows_of,
    step,
    stock_model,
    tiny_model,
    with_lora,
)
from tests.ranks import in_group

try:
    import bitsandbytes
except ImportError:
    bitsandbytes = None
needs_bitsandbytes = pytest.mark.skipif(bitsandbytes is None, reason="needs the extra qlora")

KINDS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "int8": {"load_in_8bit": True},
}


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    """A model wide enough for bitsandbytes' blocks of 64, and for 8-bit optimizer state."""
    folder = tmp_path_factory.mktemp("models") / "wide"
    sizes = {"vocab_size": 260, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    tiny_model("qwen2", initializer_range=0.1, **sizes).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def quantised(folder, kind, device="cpu"):
    config = BitsAndBytesConfig(**KINDS[kind], bnb_4bit_compute_dtype=torch.float32)
    return stock_model(folder, quantization_config=config, device_map={"": device})


def adapted(folder, kind, device, **lora):
    torch.manual_seed(0)
    return with_lora(quantised(folder, kind, device), **lora).train()


@needs_bitsandbytes
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lora", [{}, {"target_modules": ["v_proj"]}, {"use_dora": True}], ids=str)
def test_gradients_match_stock_peft_on_the_same_quantised_weights(device, wide_folder, kind, lora):
    model, ids = adapted(wide_folder, kind, device, **lora), random_ids(23, device=device)
    with ExitStack() as stack:
        # On a GPU the stock 8-bit layer also rounds its input. The reference there is the product with its weights.
        for linear in (x for x in model.modules() if bits_of(x) == 8 and device.type == "cuda"):
            weight = linear.weight.data * (linear.weight.SCB[:, None] / 127)
            stack.enter_context(swapped(linear, "forward", partial(F.linear, weight=weight, bias=linear.bias)))
        want = reference(model, [(ids, ids)])
    assert want[0] != pytest.approx(reference(with_lora(stock_model(wide_folder)).to(device), [(ids, ids)])[0])
    assert_match(step(longspan.prepare(model, 5, "disk"), input_ids=ids[None], labels=ids[None]), want)


@needs_bitsandbytes
@pytest.mark.slow
def test_the_usual_recipe_under_autocast_and_a_trace_with_dora(device, wide_folder):
    ids = random_ids(1, 23, device=device)
    model = with_lora(prepare_model_for_kbit_training(quantised(wide_folder, "nf4", device))).train()
    exact = step(model, input_ids=ids, labels=ids)[1]
    with torch.autocast(device.type, torch.bfloat16):
        stock = step(model, input_ids=ids, labels=ids)[1]
        got = step(longspan.prepare(model, 5), input_ids=ids, labels=ids)[1]
    assert relative_error(got, exact) < 1.5 * relative_error(stock, exact)
    dora = adapted(wide_folder, "nf4", device, use_dora=True).get_base_model()
    assert footprint(TraceSpec(dora, device.type), 8).working > 0


@needs_bitsandbytes
def test_fp16_on_8_bit_weights_scales_its_loss(options, wide_folder):
    result = longspan.sft(**options | {"model": wide_folder, "quant_bits": 8, "torch_dtype": "float16"})
    assert "loss_scale" in load_file(result.checkpoint / "training/optimizer.safetensors")


def quantised_across_ranks(device, folder):
    for patch in with_a_host(device):
        patch.start()
    ids = random_ids(37, device=device)
    for mode in ("ulysses", "gather"):
        torch.manual_seed(0)
        model = with_lora(prepare_model_for_kbit_training(quantised(folder, "nf4", device))).train()
        want = reference(model, [(ids, ids)])
        longspan.prepare(model, 4, "cpu", dist.group.WORLD, sequence_parallel_mode=mode, offload_weights=True)
        assert_match(step(model, input_ids=ids[None], labels=ids[None]), want)


@needs_bitsandbytes
@pytest.mark.ranks
@pytest.mark.exhaustive
def test_with_sequence_parallelism_and_parked_weights(wide_folder):
    in_group(2, quantised_across_ranks, wide_folder)


@needs_bitsandbytes
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("nf4", {"train_type": "qlora"}),
        (
            "fp4",
            {"quant_method": "bnb", "quant_bits": "4", "bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": 0},
        ),
        ("int8", {"quant_bits": 8}),
        ("nf4", None),
        ("int8", None),
    ],
    ids=str,
)
@pytest.mark.slow
def test_stock_peft_loads_the_adapter_on_quantised_weights(options, wide_folder, tmp_path, monkeypatch, kind, changes):
    """The case with no `changes` starts from a checkpoint that is already quantised."""
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    options |= {"model": wide_folder, "val_dataset": options["dataset"], "eval_on_start": True, "lora_dropout": 0}
    rows, base = rows_of(options), quantised(wide_folder, kind).train()
    if changes is None:
        options["model"] = tmp_path / "packed"
        base.save_pretrained(options["model"])
        byte_tokenizer().save_pretrained(tmp_path / "packed")
        with pytest.raises(Refused, match="already quantised"):
            longspan.sft(**options, quant_bits=4 if kind == "int8" else 8)
        with pytest.raises(Refused, match="cannot train"):
            longspan.sft(**options, tuner_type="full")
    first = longspan.sft(**options | (changes or {}) | {"max_steps": 2, "lr_scheduler_type": "constant"})
    result = longspan.sft(resume_from_checkpoint=first.checkpoint, max_steps=4)
    before, _, after = (line["eval_loss"] for line in read_log(result.output_dir, "eval_loss"))
    assert reference(base, rows)[0] == pytest.approx(before, abs=1e-4)
    tuned = PeftModel.from_pretrained(base, result.checkpoint, is_trainable=True).train()
    assert reference(tuned, rows)[0] == pytest.approx(after, abs=1e-4)
    assert after < before - 0.1


@needs_bitsandbytes
@pytest.mark.parametrize("kind", KINDS)
def test_the_plans_size_of_a_quantised_matrix_is_its_real_size(wide_folder, kind):
    linear = quantised(wide_folder, kind).model.layers[0].mlp.up_proj
    scales = [x for name, x in linear.state_dict().items() if name.endswith(("absmax", "SCB"))]
    options = SftOptions(quant_bits=8 if kind == "int8" else 4, bnb_4bit_use_double_quant=kind == "nf4")
    assert packed_size(linear, options) == pytest.approx(sum(x.nbytes for x in [linear.weight, *scales]), abs=4)


def test_a_missing_package_is_named(options, monkeypatch):
    monkeypatch.setattr("longspan.models.quantise.find_spec", lambda _: None)
    for changes in ({"tuner_type": "qlora"}, {"optim": "adamw_8bit"}):
        with pytest.raises(Refused, match=r"longspan\[qlora\]"):
            longspan.sft(**options | changes)


def update(checkpoint, start):
    weights, start = (load_file(folder / "model.safetensors") for folder in (checkpoint, start))
    return {name: weights[name] - start[name] for name in start}


@needs_bitsandbytes
def test_8_bit_adamw_follows_adamw_in_less_state_except_for_embeddings(options, wide_folder):
    options |= {"model": wide_folder, "tuner_type": "full", "add_version": True, "learning_rate": 1e-3}
    small, usual = (longspan.sft(**options, optim=optim).checkpoint for optim in ("adamw_8bit", "adamw"))
    assert 0 < relative_error(update(small, wide_folder), update(usual, wide_folder)) < 0.1
    state = load_file(small / "training/optimizer.safetensors")
    assert [state[f"state1/{x}.weight"].dtype for x in ("lm_head", "model.embed_tokens")] == [
        torch.uint8,
        torch.float32,
    ]


def test_galore_follows_its_paper(options, wide_folder):
    """The reference is Adam on the projected gradient, written out here with the stock model."""
    options |= {"model": wide_folder, "tuner_type": "full", "dataset_shuffle": False, "max_grad_norm": 0}
    options |= {"lr_scheduler_type": "constant", "learning_rate": 1e-3, "gradient_accumulation_steps": 5}
    galore = {"use_galore": True, "galore_rank": 4, "galore_update_proj_gap": 3, "galore_scale": 0.5}
    result, rows = longspan.sft(**options | galore), rows_of(options)

    model, state = stock_model(wide_folder), {}
    for number in range(1, 5):
        for name, gradient in reference(model, rows)[1].items():
            weight, each = model.get_parameter(name).data, state.setdefault(name, {"m": 0, "v": 0})
            is_projected = "layers" in name and weight.ndim == 2
            if is_projected:
                weight, gradient = (x.t() if weight.shape[0] < weight.shape[1] else x for x in (weight, gradient))
                if number in (1, 4):
                    basis = torch.linalg.svd(gradient.double())[2][:4].float()
                    each["basis"] = basis * torch.stack([row[row.abs().argmax()].sign() for row in basis])[:, None]
                gradient = gradient @ each["basis"].t()
            each["m"], each["v"] = 0.9 * each["m"] + 0.1 * gradient, 0.95 * each["v"] + 0.05 * gradient**2
            direction = each["m"] / (1 - 0.9**number) / ((each["v"] / (1 - 0.95**number)).sqrt() + 1e-8)
            if weight.ndim > 1:
                weight *= 1 - 1e-3 * 0.1
            weight -= 1e-3 * (0.5 * direction @ each["basis"] if is_projected else direction)
    start, got = load_file(wide_folder / "model.safetensors"), update(result.checkpoint, wide_folder)
    matrices = [name for name in start if "layers" in name and start[name].ndim == 2]
    want = {name: model.get_parameter(name).data - start[name] for name in matrices}
    assert relative_error({name: got[name] for name in matrices}, want) < 5e-3
    assert load_file(result.checkpoint / "training/optimizer.safetensors")[f"exp_avg/{matrices[0]}"].shape[1] == 4


@pytest.mark.parametrize(
    "changes",
    [
        {"use_galore": True, "galore_rank": 8, "galore_update_proj_gap": 3},
        {"use_galore": True, "galore_rank": 8, "torch_dtype": "float16"},
        pytest.param({"use_galore": True, "galore_rank": 32, "optim": "adamw_8bit"}, marks=needs_bitsandbytes),
        pytest.param({"optim": "adamw_8bit", "torch_dtype": "bfloat16"}, marks=needs_bitsandbytes),
    ],
    ids=str,
)
@pytest.mark.slow
def test_their_state_saves_and_resumes_bit_equal(options, wide_folder, tmp_path, monkeypatch, changes):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    options |= {"model": wide_folder, "tuner_type": "full", "save_steps": 2, "max_steps": 5, "learning_rate": 1e-3}
    whole = longspan.sft(**options | changes)
    resumed = longspan.sft(resume_from_checkpoint=whole.output_dir / "checkpoint-2", output_dir=tmp_path / "again")
    first, second = ((x.checkpoint / "model.safetensors").read_bytes() for x in (whole, resumed))
    assert first == second
