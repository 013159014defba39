"""Unusual calls and models: each gives the stock model's gradients, or is refused."""

import copy
import dataclasses
import functools

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft.helpers import rescale_adapter_scale
from transformers import AutoModelForCausalLM

import longspan
from longspan import Refused
from tests.families import FEATURES, family_model
from tests.helpers import assert_match, gradients, random_ids, step, tiled, tiny_config, tiny_model, with_lora

pytestmark = pytest.mark.filterwarnings("ignore:A soft-cap", "ignore:fan_in_fan_out")
IDS = random_ids(2, 30)
WHOLE = {"input_ids": IDS, "labels": IDS, "use_cache": False}
UNTESTED = {
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0, "init_std": 0.2},
    "lfm2": {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    "starcoder2": {},
}


def any_model(family, **changes):
    if family in FEATURES:
        return family_model(family, **changes)
    torch.manual_seed(0)
    config = tiny_config(family, **UNTESTED[family] | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").train()


def masked(mask, ids=IDS):
    """Build a batch with `mask`, without labels on masked tokens or on the tokens that follow them."""
    is_trained = mask.bool() & mask.roll(1, 1).bool()
    return {"input_ids": ids, "labels": ids.where(is_trained, -100), "attention_mask": mask, "use_cache": False}


def hiding(start, stop, rows=slice(None)):
    mask = torch.ones_like(IDS)
    mask[rows, start:stop] = 0
    return masked(mask)


def assert_exact(model, batch):
    assert_match(step(tiled(model, 7), **batch), step(model, **batch))


@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "gpt_oss", "qwen3_5_text", "lfm2", "llama4_text"])
def test_a_hole_in_the_mask_is_refused_where_hidden_tokens_count(family):
    with pytest.raises(Refused, match="attention_mask hides tokens"):
        tiled(any_model(family), 7)(**hiding(10, 16))


def test_left_padding_is_refused_where_it_would_change_the_temperature():
    with pytest.raises(Refused, match="attention_mask hides tokens before real ones"):
        tiled(family_model("llama4_text"), 7)(**hiding(0, 3))


def test_a_hole_is_exact_as_long_as_the_window_reaches_over_its_row():
    assert_exact(family_model("mistral", sliding_window=30), hiding(10, 16))
    with pytest.raises(Refused, match="limited to 29 tokens"):
        tiled(family_model("mistral", sliding_window=29), 7)(**hiding(10, 16))


@pytest.mark.parametrize("family", ["opt", "gpt2", "starcoder2"])
@pytest.mark.parametrize("hidden", [(0, 6), (10, 16)], ids=["left", "hole"])
def test_positions_are_those_that_the_stock_model_takes(family, hidden):
    assert_exact(any_model(family), hiding(*hidden, rows=0))


@pytest.mark.parametrize("weights", [(1, 0.5), (0, 1)])
def test_the_balance_loss_has_its_gradient(device, weights):
    model, results = family_model("mixtral", device=device, router_aux_loss_coef=0.1), []
    for each in (tiled(model, 7), model):
        output = each(input_ids=IDS.to(device), labels=IDS.to(device), output_router_logits=True)
        (loss := weights[0] * output.loss + weights[1] * output.aux_loss).backward()
        results.append((loss.item(), gradients(each)))
    assert_match(*results)


@dataclasses.dataclass
class NextLoraConfig(peft.LoraConfig):
    use_tomorrow: bool = False


def test_lora_settings_that_are_not_known_are_refused():
    for name, value in {
        "velora_config": peft.VeloraConfig(num_groups=2),
        "monteclora_config": peft.MontecloraConfig(),
        "layer_replication": [(0, 2), (1, 2)],
    }.items():
        with pytest.raises(Refused, match=name):
            longspan.prepare(tiny_model("llama", lora={name: value}))
    longspan.prepare(peft.get_peft_model(tiny_model(), NextLoraConfig()))
    with pytest.raises(Refused, match="use_tomorrow"):
        longspan.prepare(peft.get_peft_model(tiny_model(), NextLoraConfig(use_tomorrow=True)))


def test_the_rarer_lora_settings_that_are_accepted_are_exact(tmp_path):
    blocks = peft.BdLoraConfig(target_modules_bd_a=["o_proj"], target_modules_bd_b=["q_proj"], nblocks=2)
    for lora in (
        {"kasa_config": peft.KasaConfig()},
        {"use_bdlora": blocks, "target_modules": ["q_proj", "o_proj"]},
        {"use_qalora": True},
        {"init_lora_weights": "pissa", "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
    ):
        assert_exact(tiny_model(lora=lora), WHOLE)
    for name in "ab":
        with_lora(tiny_model(), spread=ord(name) / 500).save_pretrained(tmp_path / name)
    routed = peft.create_arrow_model(tiny_model(), [str(tmp_path / x) for x in "ab"], peft.ArrowConfig(top_k=2))
    routed.get_input_embeddings().requires_grad_()
    wanted = step(routed, **WHOLE)
    assert_match(step(longspan.prepare(routed, tile_size=7), **WHOLE), wanted)


def test_lora_on_a_recurrent_layers_convolution_is_refused():
    with pytest.raises(Refused, match="LoRA on a convolution"):
        longspan.prepare(with_lora(family_model("qwen3_5_text"), target_modules=["conv1d"], r=48))


def test_a_layer_with_its_own_copy_of_the_config_is_refused():
    model = tiny_model("llama")
    model.model.layers[1] = copy.deepcopy(model.model.layers[0])
    with pytest.raises(Refused, match="own config"):
        tiled(model, 7)(**WHOLE)


def adapted_ends():
    return tiny_model(lora={"target_modules": ["embed_tokens", "q_proj", "down_proj", "lm_head"]})


def scale_adapters(model):
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("default", 3)


@pytest.mark.parametrize("keep_layers", [0, 1.5])
@pytest.mark.parametrize("change", ["rescaled", "scaled later", "hook removed", "hook added", "attribute"])
def test_the_backward_pass_sees_the_settings_and_hooks_of_the_forward_pass(device, change, keep_layers):
    model, results = adapted_ends().to(device), []
    batch = {"input_ids": IDS.to(device), "labels": IDS.to(device)}
    for each in (tiled(model, 7, keep_layers=keep_layers), model):
        layer = each.get_decoder().layers[0]
        hook = functools.partial(layer.mlp.register_forward_hook, lambda _, __, out: out * 3)
        during = {"rescaled": lambda each=each: rescale_adapter_scale(each, 3), "hook removed": hook}
        with during.get(change, torch.enable_grad)():
            loss = each(**batch).loss
        if change == "scaled later":
            scale_adapters(each)
        elif change == "hook added":
            hook()
        elif change == "attribute":
            layer.self_attn.scaling = 2.0
        loss.backward()
        results.append((loss.item(), gradients(each)))
        assert layer.self_attn.scaling == (2.0 if change == "attribute" else 8**-0.5)
    assert_match(*results)


def test_a_hook_that_has_removed_itself_does_not_fire_again_in_the_backward_pass():
    model, calls = tiled(tiny_model(), 7), []
    hook = model.model.layers[0].register_forward_pre_hook(lambda *_: calls.append(hook.remove()))
    step(model, **WHOLE)
    assert len(calls) == 1


def test_adapters_on_the_embedding_that_are_switched_between_two_calls_are_refused():
    model = tiny_model(lora={"target_modules": ["embed_tokens"]})
    model.add_adapter("other", peft.LoraConfig(target_modules=["embed_tokens"]))
    first = longspan.prepare(model, tile_size=7)(**WHOLE).loss
    model.set_adapter("other")
    with pytest.raises(Refused, match="adapters changed"):
        (first + model(**WHOLE).loss).backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.merge_adapter(), "adapters changed"),
        (lambda model: model.get_decoder().layers[0].input_layernorm.weight.detach().mul_(2), "weight or buffer"),
    ],
)
def test_frozen_weights_that_change_before_the_backward_pass_are_refused(change, message):
    model = tiled(tiny_model(lora={}), 7)
    loss = model(**WHOLE).loss
    change(model)
    with pytest.raises(Refused, match=message):
        loss.backward()


PLACES = ["model.embed_tokens", "model.layers.0", "model.layers.0.self_attn.o_proj", "model.layers.1.mlp", "model.norm"]


@pytest.mark.parametrize("trained", ["", "layers.1.", "lm_head"], ids=["all", "last layer", "head"])
@pytest.mark.parametrize("place", [*PLACES, "model.layers.0.self_attn.q_proj"])
@pytest.mark.parametrize("keep_layers", [0, 2])
def test_a_hook_that_uses_a_trained_tensor_from_outside_is_refused(place, trained, keep_layers):
    model, outside = tiled(tiny_model(), 7, keep_layers=keep_layers), torch.nn.Parameter(torch.ones(32))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    model.get_submodule(place).register_forward_hook(lambda _, __, out: out * outside)
    with pytest.raises(Refused, match="from outside its own module"):
        step(model, **WHOLE)


@pytest.mark.parametrize("place", PLACES)
def test_a_hook_that_reads_its_parameter_from_its_module_is_exact(place):
    model = tiny_model()
    model.get_submodule(place).steering = torch.nn.Parameter(torch.randn(32))
    model.get_submodule(place).register_forward_hook(lambda module, _, out: out * module.steering)
    assert_exact(model, WHOLE)


def test_a_frozen_embedding_that_is_made_to_need_gradients_is_no_outside_tensor():
    model = tiny_model(lora={"modules_to_save": ["lm_head"]})
    model.enable_input_require_grads()
    assert_exact(model, WHOLE)


@pytest.mark.parametrize(
    "argument",
    [
        {"is_causal": False},
        {"ignore_index": 0},
        {"sliding_window": 0},
        {"position_ids": torch.arange(30).expand(3, 2, 30)},
        {"position_ids": torch.arange(29)[None]},
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_an_argument_that_would_change_the_stock_loss_is_refused(argument):
    with pytest.raises(Refused, match=next(iter(argument))):
        tiled(family_model("qwen3_5_text"), 7)(**WHOLE | argument)


def test_arguments_at_the_value_that_changes_nothing_are_accepted():
    neutral = {"is_causal": True, "ignore_index": -100, "logits_to_keep": 0, "output_hidden_states": False}
    assert_exact(tiny_model(), WHOLE | neutral)


def test_adapter_names_work_for_one_row_and_are_refused_for_several():
    model = tiny_model(lora={})
    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.eval().requires_grad_()
    one = {"input_ids": IDS[:1], "labels": IDS[:1], "adapter_names": ["other"]}
    assert_exact(model, one)
    with pytest.raises(Refused, match="adapter_names"):
        tiled(model, 7)(**WHOLE, adapter_names=["default", "other"])


DRAWN_FAMILIES = ["llama", "mistral", "gpt2", "gemma3_text", "gpt_oss", "llama4_text", "qwen3_5_text", *UNTESTED]
DRAWN_ADAPTERS = {
    "none": None,
    "plain": {},
    "DoRA": {"use_dora": True},
    "rsLoRA": {"use_rslora": True, "bias": "all"},
    "VeLoRA": {"velora_config": peft.VeloraConfig(num_groups=2, init_type="batch_average")},
}
# Each entry also says whether the engine must accept the arguments.
DRAWN_ARGUMENTS = [
    *[({}, True)] * 4,
    ({"num_items_in_batch": 50}, True),
    ({"is_causal": True, "ignore_index": -100, "output_attentions": False}, True),
    ({"is_causal": False}, False),
    ({"ignore_index": 0}, False),
]


@functools.cache
def drawn_models(family, adapter):
    """The stock model, and a copy for `prepare`."""
    model = any_model(family)
    if (lora := DRAWN_ADAPTERS[adapter]) is not None:
        model = with_lora(model, target_modules=["c_attn"] if family == "gpt2" else ["q_proj", "v_proj"], **lora)
    return model, copy.deepcopy(model)


@st.composite
def drawn_batches(draw):
    """Draw a batch, the equivalent calls of the stock model, and whether a row has masked tokens in its middle."""
    rows, length = draw(st.integers(1, 2)), draw(st.integers(8, 24))
    ids = random_ids(rows, length, seed=length)
    if draw(st.integers(0, 3)) == 0:  # packed: the stock model carries a recurrent state across documents
        cut = draw(st.integers(2, length - 2))
        positions = torch.cat([torch.arange(cut), torch.arange(length - cut)]).expand(rows, -1)
        batch = {"input_ids": ids, "labels": ids.where(positions > 0, -100), "position_ids": positions}
        return batch, [{"input_ids": x, "labels": x.clone()} for x in ids.split([cut, length - cut], 1)], False
    mask, has_hole = torch.ones_like(ids), False
    for row in mask:
        left, right, hole = (draw(st.integers(0, 2)) for _ in range(3))
        row[:left] = row[length - right :] = 0
        if hole and draw(st.booleans()):
            row[left + 1 : left + 1 + hole], has_hole = 0, True
    batch = masked(mask, ids)
    if draw(st.booleans()):
        batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    return batch, [batch], has_hole


@pytest.mark.parametrize("family", DRAWN_FAMILIES)
@settings(max_examples=20)
@given(
    adapter=st.sampled_from(["none", "plain", *DRAWN_ADAPTERS]),
    drawn=drawn_batches(),
    arguments=st.sampled_from(DRAWN_ARGUMENTS),
    tile=st.integers(3, 30),
    keep_layers=st.sampled_from([0, 1.5]),
)
@pytest.mark.slow
def test_every_drawn_call_is_exact_or_refused(family, adapter, drawn, arguments, tile, keep_layers):
    (model, prepared), (batch, calls, has_hole), (more, is_accepted) = drawn_models(family, adapter), drawn, arguments
    try:
        found = step(longspan.prepare(prepared, tile_size=tile, keep_layers=keep_layers), **batch, **more)
    except Refused:
        counts_padding = family == "llama4_text" and not batch.get("attention_mask", IDS.new_ones(1, 1))[:, 0].all()
        assert has_hole or counts_padding or adapter == "VeLoRA" or not is_accepted, "an ordinary call was refused"
        return
    count = {"num_items_in_batch": max(1, int((batch["labels"][:, 1:] != -100).sum())), "use_cache": False}
    loss = sum(model(**call | count | more).loss for call in calls)
    loss.backward()
    assert_match(found, (loss.item(), gradients(model)))
