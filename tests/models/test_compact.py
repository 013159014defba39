"""4-bit experts and checkpoints in FP8 or MXFP4, against stock PEFT on the same dequantised weights."""

import json
import weakref
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file

import longspan
from longspan import Refused, evaluate, export
from longspan.commands.cli import main
from longspan.engine.hf import formats
from longspan.engine.hf.dequantising import dequantise_parameters
from longspan.engine.planner.footprint import TraceSpec
from longspan.engine.planner.trace import footprint
from longspan.models.blueprint import make_blueprint
from longspan.models.build import load_model, load_weights
from longspan.models.placement import choose_placement
from longspan.options.resolve import check_values, complete
from longspan.sizing.weights import weigh
from tests.engine.test_decoder import decoder_for
from tests.engine.test_offload import with_a_host
from tests.helpers import (
    assert_match,
    batch_of,
    chat,
    flags,
    random_ids,
    read_log,
    reference,
    rows_of,
    step,
    stock_model,
    with_notices,
    write_jsonl,
)
from tests.models import compact
from tests.models.compact import EXPERTS
from tests.ranks import on_ranks
from tests.train.test_layouts import with_gradients

pytest.importorskip("bitsandbytes")

KINDS = ["nf4", "fp8", "mxfp4"]
ON_EXPERTS = {"target_parameters": EXPERTS}
exhaustive = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A function that returns the options to load a kind of model, and a folder with its dequantised weights."""

    @cache
    def make(kind, device="cpu"):
        root = tmp_path_factory.mktemp("compact")
        origin, packed, plain = (root / name for name in ("origin", "packed", "plain"))
        method, _, family = kind.partition("-")
        compact.plain_checkpoint(origin, family or ("gpt_oss" if "mxfp4" in kind else "qwen3_moe"))
        if method == "nf4":
            return {"model": origin, "tuner_type": "qlora"}, compact.through_4_bits(origin, plain, device=device)
        if method == "fp4":
            asked = {"quant_bits": 4, "bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}
            compact.through_4_bits(origin, plain, quant_type="fp4", nested=False, device=device)
            return {"model": origin, **asked}, plain
        (compact.fp8_checkpoint if "fp8" in method else compact.mxfp4_checkpoint)(origin, packed)
        compact.dequantised_by_transformers(packed, origin, plain)
        if not method.endswith("+nf4"):
            return {"model": packed}, plain
        rounded = compact.through_4_bits(plain, root / "rounded", experts="fp8" in method, device=device)
        return {"model": packed, "tuner_type": "qlora"}, rounded

    return make


def blueprint_of(given, device="cpu"):
    usual = {"torch_dtype": "float32", "lora_dropout": 0, "lora_rank": 2}
    options = complete(check_values(usual | given), needs_data=False)
    return make_blueprint(options, choose_placement(options.torch_dtype, device_type=torch.device(device).type))


def built(given, plain, device):
    """longspan's model, and stock PEFT's with the same adapter."""
    blueprint = blueprint_of(given, device)
    model = load_model(blueprint.source, blueprint.options, blueprint.placement)[0]
    adapter = replace(model.peft_config["default"], base_model_name_or_path=None)
    stock = get_peft_model(stock_model(plain), adapter).to(device).train()
    with torch.no_grad():
        for name, parameter in stock.named_parameters():
            if "lora_B" in name:
                model.get_parameter(name).normal_(std=0.05)
            if "lora_A" in name or "lora_B" in name:
                parameter.copy_(model.get_parameter(name))
    return model, stock


def dequantised_state(given):
    blueprint = blueprint_of(given)
    model = load_weights(blueprint.source.name, blueprint.source, blueprint.options, blueprint.placement)
    dequantise_parameters(model)
    return model.state_dict()


def assert_equal_weights(found, wanted):
    assert found.keys() == wanted.keys()
    assert [name for name, x in wanted.items() if not torch.equal(found[name], x)] == []


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("nf4", {"keep_layers": 2}),
        ("nf4", ON_EXPERTS | {"offload_weights": True}),
        ("fp8", {"offload_weights": True, "keep_layers": 1}),
        ("mxfp4", ON_EXPERTS),
        *(
            pytest.param(kind, changes, marks=exhaustive)
            for kind, changes in [
                ("fp4", {"target_parameters": EXPERTS[1:], "keep_layers": 2}),
                ("nf4", {"use_dora": True}),
                ("nf4", ON_EXPERTS | {"engine": "stock"}),
                *((f"nf4-{family}", {}) for family in ("gpt_oss", "mixtral", "qwen3_next", "deepseek_v3")),
                ("fp8", ON_EXPERTS),
                ("fp8-llama", {"use_dora": True}),
                ("fp8+nf4", {}),
                ("mxfp4", {"keep_layers": 2, "offload_weights": True}),
                ("mxfp4+nf4", {}),
            ]
        ),
    ],
    ids=str,
)
def test_gradients_match_stock_peft_on_the_dequantised_weights(device, checkpoints, kind, changes):
    given, plain = checkpoints(kind, device.type)
    rows = [(ids, ids) for ids in random_ids(23, device=device).split([14, 9])]
    with ExitStack() as stack:
        for patch in with_a_host(device):
            stack.enter_context(patch)
        model, stock = built(given | {"tile_size": 8} | changes, plain, device)
        batch = batch_of(rows, "right" if "engine" in changes else "packed")
        assert_match(step(model, **batch), reference(stock, rows))
    stacks = [x for x in model.modules() if isinstance(x, formats.QuantisedTensor) and len(x.shape) == 3]
    assert bool(stacks) == ("llama" not in kind)
    assert not any(x.ndim == 3 for name, x in model.named_parameters() if "experts" in name)


@pytest.mark.parametrize("way", ["grouped_mm", "eager"])
def test_a_pass_dequantises_its_experts_once_and_kept_graphs_do_not_hold_them(checkpoints, way):
    given, plain = checkpoints("nf4")
    model, stock = built(given | {"tile_size": 8, "keep_layers": 2}, plain, "cpu")
    model.set_experts_implementation(way)
    ids, made, decode = random_ids(23), [], formats.decode

    def recording(kind, parts, shape, dtype):
        result = decode(kind, parts, shape, dtype)
        made.extend([weakref.ref(result.untyped_storage())] * (len(shape) == 3))
        return result

    with mock.patch.object(formats, "decode", recording):
        loss = model(input_ids=ids[None], labels=ids[None]).loss
    assert [x() for x in made] == [None] * 4  # two stacks in each of two layers
    loss.backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
    assert_match((loss.item(), found), reference(stock, [(ids, ids)]))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("nf4", {}), *(pytest.param(kind, ON_EXPERTS, marks=exhaustive) for kind in KINDS)],
    ids=str,
)
def test_generation_is_the_stock_models_and_a_new_token_dequantises_only_its_experts(
    device, checkpoints, kind, changes
):
    given, plain = checkpoints(kind, device.type)
    model, stock = built(given | changes, plain, device)
    ids, lm = random_ids(20, device=device), model.get_base_model()
    with torch.no_grad():
        wanted = stock.eval()(input_ids=ids[None]).logits[0, -3:]
    decoder, ids = decoder_for(lm, 8), ids.tolist()
    with decoder.running(), mock.patch.object(formats, "decode", wraps=formats.decode) as decode:
        first = decoder.read(ids[:-2])
        assert any(len(call.args[2]) == 3 for call in decode.call_args_list)
        decode.reset_mock()
        found = torch.stack([first, *map(decoder.step, ids[-2:])])
        assert not any(len(call.args[2]) == 3 for call in decode.call_args_list)
    assert (found - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_a_stack_is_dequantised_a_few_experts_at_a_time_to_the_same_numbers(checkpoints, monkeypatch, kind):
    given, plain = checkpoints(kind)
    for each in (formats.Bnb4bit, formats.BlockFp8, formats.Mxfp4):
        monkeypatch.setattr(each, "most_numbers", 3 * (4096 if kind == "mxfp4" else 1024))
    assert_equal_weights(dequantised_state(given), stock_model(plain).state_dict())


@pytest.mark.parametrize("kind", KINDS)
@exhaustive
def test_in_bf16_the_weights_are_rounded_as_the_libraries_round_them(checkpoints, tmp_path, kind):
    given, plain = checkpoints(kind)
    if kind == "nf4":
        plain = compact.through_4_bits(given["model"], tmp_path, dtype=torch.bfloat16)
    wanted = stock_model(plain, dtype=torch.bfloat16).state_dict()
    assert_equal_weights(dequantised_state(given | {"torch_dtype": "bfloat16"}), wanted)


@pytest.mark.parametrize("block", [(12, 20), None], ids=str)
def test_fp8_with_ragged_blocks_or_one_scale(tmp_path, block):
    """If joining an expert's gate and up matrices would cut through an FP8 block, they are dequantised on loading."""
    origin = compact.plain_checkpoint(tmp_path / "origin")
    plain = compact.rewritten(origin, tmp_path / "plain", compact.fp8_tensors(origin, block)[1])
    found = dequantised_state({"model": compact.fp8_checkpoint(origin, tmp_path / "packed", block)})
    assert_equal_weights(found, stock_model(plain).state_dict())


def test_fp8_that_cannot_be_read_exactly_is_refused(tmp_path):
    origin, key = compact.plain_checkpoint(tmp_path / "origin", "llama"), "model.layers.0.mlp.up_proj.weight"
    good, scales = compact.fp8_tensors(origin)[0], f"{key}_scale_inv"
    faults = {
        "there is no": {name: x for name, x in good.items() if name != scales},
        "block size needs": good | {scales: good[scales].t().contiguous()},
        "not a matrix in E4M3": good | {key: good[key].view(torch.int8)},
    }
    for message, tensors in faults.items():
        with pytest.raises(Refused, match=message):
            dequantised_state({"model": compact.fp8_checkpoint(origin, tmp_path / message, tensors=tensors)})


def test_what_cannot_work_is_refused_before_loading(checkpoints):
    (nf4, _), (fp8, _) = checkpoints("nf4"), checkpoints("fp8")
    for given in (nf4 | {"modules_to_save": ["experts"]}, fp8 | {"modules_to_save": ["q_proj"]}):
        with pytest.raises(Refused, match="names a quantised matrix"):
            blueprint_of(given)
    with pytest.raises(Refused, match="already quantised by fp8"):
        blueprint_of(fp8 | {"quant_bits": 8})
    model = stock_model(checkpoints("fp8")[1])
    model.config.quantization_config = {"quant_method": "fp8"}
    with pytest.raises(Refused, match="dequantize=True"):
        longspan.prepare(model)


@pytest.mark.parametrize("kind", KINDS)
def test_the_plan_has_the_weights_real_size_and_a_layer_of_dequantised_experts(checkpoints, kind):
    given, plain = checkpoints(kind)
    blueprint, notices = with_notices(blueprint_of, given)
    model, skeleton = (
        load_model(blueprint.source, blueprint.options, blueprint.placement)[0],
        blueprint.compact_skeleton(),
    )
    planned = weigh(skeleton, blueprint.source.config, blueprint.options, has_host=True)
    assert planned.weights == sum(x.nbytes for x in model.parameters())
    assert any("dequantised to float32" in notice for notice in notices) == (kind != "nf4")
    if kind == "nf4":  # a trace takes a second
        whole = blueprint_of({"model": plain}).skeleton
        experts = sum(x.nbytes for x in whole.model.layers[0].mlp.experts.parameters())
        working, without = (footprint(TraceSpec(x, "cuda"), 8).working for x in (skeleton, whole))
        assert working >= without + experts


def test_weights_in_pytorchs_own_format_load_too_and_missing_ones_are_refused(checkpoints, tmp_path):
    given, plain = checkpoints("nf4")
    tensors, folder = load_file(given["model"] / "model.safetensors"), tmp_path / "pickled"
    (compact.rewritten(given["model"], folder, {}) / "model.safetensors").unlink()
    with pytest.raises(Refused, match="Cannot read the weights"):
        dequantised_state(given | {"model": folder})
    torch.save(tensors, folder / "pytorch_model.bin")
    assert_equal_weights(dequantised_state(given | {"model": folder}), stock_model(plain).state_dict())
    for name in ("gate_proj", "up_proj", "down_proj"):
        del tensors[f"model.layers.1.mlp.experts.7.{name}.weight"]
    with pytest.raises(Refused, match=r"do not fit.*experts"):
        dequantised_state(given | {"model": compact.rewritten(given["model"], tmp_path / "short", tensors)})


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("nf4", ON_EXPERTS),
        *(pytest.param(kind, {}, marks=exhaustive) for kind in [*KINDS, "fp8+nf4"]),
        pytest.param("mxfp4", ON_EXPERTS | {"offload_weights": True, "packing": True}, marks=exhaustive),
        pytest.param("fp8", {"engine": "stock"}, marks=exhaustive),
        pytest.param("mxfp4", {"engine": "stock"}, marks=exhaustive),
        pytest.param("fp8", {"tuner_type": "full"}, marks=exhaustive),
        pytest.param("mxfp4", {"tuner_type": "full"}, marks=exhaustive),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_run_resumes_evaluates_and_exports(device, options, checkpoints, tmp_path, monkeypatch, kind, changes):
    if device.type == "cpu":
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    elif "engine" in changes:
        pytest.skip("on a GPU transformers would want its kernels from the hub")
    (given, plain), rows, data = checkpoints(kind, device.type), rows_of(options), {"val_dataset": options["dataset"]}
    options |= given | data | changes | {"lora_dropout": 0, "lr_scheduler_type": "constant", "tile_size": 64}
    first = longspan.sft(**options | {"max_steps": 1, "eval_on_start": True})
    last = longspan.sft(resume_from_checkpoint=first.checkpoint, max_steps=2).checkpoint
    before, _, after = (line["eval_loss"] for line in read_log(last.parent, "eval_loss"))
    if "tuner_type" in changes:
        tuned = stock_model(last)
    else:
        tuned = PeftModel.from_pretrained(stock_model(plain), last, is_trainable=True).cpu()
    merged = stock_model(export(adapters=last, output_dir=tmp_path / "merged"))
    assert reference(stock_model(plain), rows)[0] == pytest.approx(before, abs=1e-4)
    assert [reference(model, rows)[0] for model in (tuned, merged)] == pytest.approx([after] * 2, abs=1e-4)
    measured = evaluate(adapters=last, **data, torch_dtype="float32", output_dir=tmp_path / "eval")
    assert measured["loss"] == pytest.approx(after, abs=1e-4)
    assert after < before - 0.1
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())


@pytest.mark.parametrize("kind", KINDS)
@exhaustive
def test_verify_accepts_them(device, checkpoints, monkeypatch, kind):
    if device.type == "cpu":
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    given = checkpoints(kind)[0] | {"max_length": 40, "tile_size": 16, "torch_dtype": "float32"}
    assert main(["verify", *flags(given)[1:]]) == 0


@pytest.mark.ranks
@exhaustive
def test_on_two_ranks_with_shared_prefixes_and_sharded_or_offloaded_weights(device, options, checkpoints, tmp_path):
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("the ranks would take the GPUs")
    write_jsonl(options["dataset"], [chat("Clause. " * 40 + question, "Yes.") for question in ("Who?", "When?")])
    layouts = [
        ("nf4", {"sequence_parallel_size": 2, "offload_weights": True} | ON_EXPERTS),
        ("nf4", {"sequence_parallel_size": 2, "shard": "full"} | ON_EXPERTS),
        ("fp8", {"sequence_parallel_size": 2, "shard": "full"}),
        ("fp8-llama", {"tp_size": 2}),
        ("mxfp4", {"sequence_parallel_size": 2, "shard": "optimizer"}),
        ("mxfp4", {"shard": "full", "gradient_accumulation_steps": 1}),
    ]
    options |= {"max_steps": 2, "save_steps": 1, "lora_dropout": 0, "lora_rank": 2, "tile_size": 64}
    runs = [
        options | checkpoints(kind)[0] | layout | {"output_dir": tmp_path / f"run-{index}"}
        for index, (kind, layout) in enumerate(layouts)
    ]
    rows, shares = rows_of(options), []
    for (kind, _), (last, found) in zip(layouts, on_ranks(2, with_gradients, runs)[0], strict=True):
        base, line = stock_model(checkpoints(kind)[1]), read_log(last.parent)[-1]
        stock = PeftModel.from_pretrained(base, last.with_name("checkpoint-1"), is_trainable=True).cpu()
        assert_match((line["loss"], {name: torch.from_numpy(x) for name, x in found.items()}), reference(stock, rows))
        shares.append(line["computed_share"])
    assert max(shares[:-1]) < 0.6
