"""The loss and every gradient must match the stock model's."""

import copy
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from transformers import AutoTokenizer

import longspan
from longspan.engine.fused import lora as fused_lora
from tests.helpers import (
    SMOLLM,
    assert_match,
    batch_of,
    gradients,
    random_ids,
    reference,
    step,
    stock_model,
    tiled,
    tiny_model,
    with_lora,
)

cached_model = functools.cache(lambda family, lora, device: tiny_model(family, {} if lora else None, device))


@st.composite
def rows(draw):
    found = []
    for seed in range(draw(st.integers(1, 3))):
        length = draw(st.integers(1, 40))
        ids = random_ids(length, seed=seed)
        anywhere = st.lists(st.booleans(), min_size=length, max_size=length)
        suffix = st.integers(0, length).map(lambda first, length=length: [at >= first for at in range(length)])
        found.append((ids, ids.where(torch.tensor(draw(anywhere | suffix)), -100)))
    return found


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@settings(max_examples=18)
@given(rows=rows(), tile=st.integers(2, 50), layout=st.sampled_from(["right", "left", "packed"]), keep=st.booleans())
@pytest.mark.slow
def test_any_lengths_tiles_batches_and_labels(device, family, lora, rows, tile, layout, keep):
    model = cached_model(family, lora, device)
    rows = [(ids.to(device), labels.to(device)) for ids, labels in rows]
    assert_match(step(tiled(model, tile, keep_attention=keep), **batch_of(rows, layout)), reference(model, rows))


@pytest.mark.parametrize("tile", [1, 4])
def test_one_label_at_every_position(device, tile):
    model, ids = tiny_model(device=device), random_ids(13, device=device)
    prepared = tiled(model, tile)
    for position in range(1, len(ids)):
        labels = torch.full_like(ids, -100)
        labels[position] = ids[position]
        assert_match(step(prepared, input_ids=ids[None], labels=labels[None]), reference(model, [(ids, labels)]))


@pytest.mark.parametrize("count", [None, 0])
def test_no_labels_give_zero_loss_and_zero_gradients(device, count):
    model, ids = tiled(tiny_model(device=device), 4), random_ids(1, 9, device=device)
    loss, found = step(model, input_ids=ids, labels=torch.full_like(ids, -100), num_items_in_batch=count)
    assert loss == 0
    assert found.keys() == dict(model.named_parameters()).keys()
    assert not any(gradient.any() for gradient in found.values())


def with_head_bias(model):
    model.lm_head.bias = torch.nn.Parameter(torch.randn(model.config.vocab_size))
    return model


def training_only(*parts, lora=None):
    model = tiny_model(lora=lora)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(part in name for part in parts))
    return model


def with_input_gradients(model):
    model.enable_input_require_grads()
    return model


def with_checkpointing(model):
    model.gradient_checkpointing_enable()
    return model


def with_hook(model, path):
    """Add a hook that reads a module's output, which a fused shortcut would skip or hide."""
    next(module for name, module in model.named_modules() if name.endswith(path)).register_forward_hook(
        lambda _, __, out: out.tanh()
    )
    return model


def with_two_adapters(model):
    model.add_adapter("other", LoraConfig(r=2, target_modules=["down_proj", "q_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    return model


def with_rope(rope_type, **parameters):
    rope = {"rope_type": rope_type, "rope_theta": 100.0, "factor": 4.0, **parameters}
    return tiny_model("llama", max_position_embeddings=8, rope_parameters=rope)


LORA_PARTS = ("base_layer", "lora_A.default", "lora_B.default", "lora_dropout.default")
ORIGINAL = {"original_max_position_embeddings": 7}
VARIANTS = {
    "tied head": lambda: tiny_model("llama", tie_word_embeddings=True),
    "head with a bias": lambda: with_head_bias(tiny_model()),
    "padding row": lambda: tiny_model("llama", pad_token_id=int(random_ids(1))),
    "one K/V head, wide heads": lambda: tiny_model("qwen3", num_key_value_heads=1, head_dim=24),
    "only the head": lambda: training_only("lm_head"),
    "only the embedding": lambda: training_only("embed_tokens"),
    "only the last layer": lambda: training_only("layers.1."),
    "only the first MLP": lambda: training_only("layers.0.mlp"),
    "only values": lambda: training_only("v_proj"),
    "LoRA on head and embedding": lambda: tiny_model(lora={"target_modules": ["lm_head", "embed_tokens", "q_proj"]}),
    "modules_to_save": lambda: tiny_model(lora={"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
    "trainable tokens": lambda: tiny_model(lora={"trainable_token_indices": random_ids(3).tolist()}),
    "DoRA": lambda: tiny_model(lora={"use_dora": True}),
    "rsLoRA with biases": lambda: tiny_model(lora={"use_rslora": True, "bias": "all"}),
    "LoRA with its own bias": lambda: tiny_model(lora={"lora_bias": True, "target_modules": ["q_proj", "v_proj"]}),
    "LoRA with a frozen A": lambda: training_only("lora_B", lora={}),
    "two adapters": lambda: with_two_adapters(tiny_model(lora={})),
    "MLP biases": lambda: tiny_model("llama", mlp_bias=True),
    **{
        f"hook on {path}": lambda path=path: with_hook(tiny_model(lora={}), path)
        for path in ("layers.0", "mlp", "down_proj", *(f"down_proj.{part}" for part in LORA_PARTS))
    },
    "input gradients on": lambda: with_input_gradients(tiny_model(lora={})),
    "checkpointing on": lambda: with_checkpointing(tiny_model(lora={})),
    "linear RoPE": lambda: with_rope("linear"),
    "yarn RoPE": lambda: with_rope("yarn", original_max_position_embeddings=2),
    "dynamic RoPE": lambda: with_rope("dynamic"),
    "llama3 RoPE": lambda: with_rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    "longrope": lambda: with_rope("longrope", short_factor=[1.0] * 4, long_factor=[3.0] * 4, **ORIGINAL),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_model_variants(device, variant):
    model, ids = VARIANTS[variant]().to(device), random_ids(23, device=device)
    assert_match(step(tiled(model, 5), input_ids=ids[None], labels=ids[None]), reference(model, [(ids, ids)]))


def test_a_long_row_does_not_change_the_next_rows_dynamic_rope(device):
    model, long, short = with_rope("dynamic").to(device), random_ids(1, 60, device=device), random_ids(20).to(device)
    prepared = tiled(model, 5)
    prepared(input_ids=long, labels=long)
    assert_match(step(prepared, input_ids=short[None], labels=short[None]), reference(model, [(short, short)]))


def test_several_loss_chunks_in_a_tile(device, monkeypatch):
    monkeypatch.setattr("longspan.engine.engine.loss_chunk_size", lambda *_: 3)
    model, ids = tiny_model(device=device), random_ids(23, device=device)
    assert_match(step(tiled(model, 10), input_ids=ids[None], labels=ids[None]), reference(model, [(ids, ids)]))


def test_accumulation_over_unequal_rows_with_both_graphs_alive(device):
    model = tiny_model("llama", tie_word_embeddings=True, device=device)
    rows = [(ids, ids) for ids in (random_ids(19, device=device), random_ids(4, seed=1, device=device))]
    prepared = tiled(model, 6)
    loss = sum(prepared(ids[None], labels=ids[None], num_items_in_batch=torch.tensor(21)).loss for ids, _ in rows)
    loss.backward()
    assert_match((loss.item(), gradients(prepared)), reference(model, rows))


def test_scaling_the_loss_afterwards_scales_every_gradient(device):
    model, ids = tiny_model(device=device), random_ids(17, device=device)
    prepared = tiled(model, 5)
    loss = prepared(input_ids=ids[None], labels=ids[None]).loss
    (loss * -37).backward()
    found = {name: gradient / -37 for name, gradient in gradients(prepared).items()}
    assert_match((loss.item(), found), reference(model, [(ids, ids)]))


def test_arguments_mean_what_they_mean_in_transformers(device):
    model, ids = tiny_model(device=device), random_ids(2, 12, device=device)
    restarting = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 7, 8, 9, 10]], device=device)
    holed, labels = torch.ones_like(ids), ids.clone()
    holed[0, 3:6], labels[0, 4:7] = 0, -100
    for batch in (
        {"labels": ids, "position_ids": restarting},
        {"labels": ids, "position_ids": restarting, "attention_mask": torch.ones_like(ids)},
        {"labels": labels, "attention_mask": holed},
        {"labels": ids, "shift_labels": ids.flip(1)},
    ):
        assert_match(
            step(tiled(model, 5), input_ids=ids, **batch), step(model, input_ids=ids, use_cache=False, **batch)
        )


def test_inputs_embeds_get_their_gradient(device):
    model, ids = tiny_model(device=device), random_ids(2, 11, device=device)
    embeds, results = torch.randn(2, 11, 32, device=device), []
    for each in (tiled(model, 4), model):
        leaf = embeds.clone().requires_grad_()
        loss, found = step(each, inputs_embeds=leaf * 2, labels=ids)
        results.append((loss, found | {"embeds": leaf.grad}))
    assert_match(*results)


def test_evaluation_loss_and_correct_tokens(device):
    model, ids = tiny_model(device=device).eval(), random_ids(2, 30, device=device)
    with torch.inference_mode():
        labels = ids.clone()
        labels[:, 1:20] = model(ids).logits.argmax(-1)[:, :19]
        stock, output = model(ids, labels=labels), tiled(model, 7)(ids, labels=labels)
    assert output.loss.item() == pytest.approx(stock.loss.item(), abs=1e-5)
    assert output.correct_tokens == (stock.logits.argmax(-1)[:, :-1] == labels[:, 1:]).sum() >= 38


@pytest.mark.parametrize("keep", [True, False])
def test_lora_dropout_matches_the_stock_model_under_the_same_masks(device, keep, monkeypatch):
    model, ids = tiny_model(lora={"lora_dropout": 0.3}, device=device), random_ids(17, device=device)
    prepared, draw, masks = tiled(model, 5, keep_attention=keep), fused_lora.dropout, []

    def recorded(*arguments):
        dropped, mask = draw(*arguments)
        masks.append(mask)
        return dropped, mask

    with monkeypatch.context() as patch:
        patch.setattr(fused_lora, "dropout", recorded)
        loss = prepared(input_ids=ids[None], labels=ids[None]).loss
    state = torch.get_rng_state()
    loss.backward()
    assert torch.equal(state, torch.get_rng_state())
    assert len(masks) == 2 * 4 * 7 and not torch.equal(masks[0], masks[7])  # by layer, tile and adapter
    dropouts = [module for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    for number, module in enumerate(dropouts):
        layer, adapter = divmod(number, 7)
        mask = torch.cat(masks[28 * layer : 28 * (layer + 1)][adapter::7])
        module.register_forward_hook(lambda _, args, __, mask=mask: args[0] * mask / 0.7)
    assert_match((loss.item(), gradients(prepared)), reference(model, [(ids, ids)]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_dropout_is_pytorchs_bit_for_bit(dtype):
    x, results = torch.randn(101, 99, dtype=dtype).t(), []
    for dropout in (fused_lora.dropout, lambda *given: torch.native_dropout(*given, True)):
        torch.manual_seed(0)
        dropped, mask = dropout(x, 0.05)
        results.append((dropped, mask.bool(), torch.get_rng_state()))
    assert all(map(torch.equal, *results))


@pytest.mark.filterwarnings("ignore:attention_dropout")
@pytest.mark.parametrize("keep", [True, False])
def test_attention_dropout_matches_the_stock_model_under_the_same_masks(device, keep, monkeypatch):
    model, ids = tiny_model(attention_dropout=0.4, device=device), random_ids(12, device=device)
    draw, blocks = longspan.attention.plain.PlainKernel._dropout_factors, []

    def recorded(kernel, weights):
        blocks.append(draw(kernel, weights))
        return blocks[-1]

    monkeypatch.setattr(longspan.attention.plain.PlainKernel, "_dropout_factors", recorded)
    got = step(tiled(model, 6, keep_attention=keep), input_ids=ids[None], labels=ids[None])

    def same_dropout(weights, **_):
        first, diagonal, past = (blocks.pop(0).flatten(0, 1) for _ in range(3))
        assert not torch.equal(first, diagonal)
        return weights * torch.cat([torch.cat([first, first], -1), torch.cat([past, diagonal], -1)], -2)

    monkeypatch.setattr(torch.nn.functional, "dropout", same_dropout)
    assert_match(got, reference(model, [(ids, ids)]))


@pytest.mark.hub
@pytest.mark.parametrize("lora", [pytest.param(False, marks=pytest.mark.exhaustive), True], ids=["full", "lora"])
def test_real_weights(device, lora):
    torch.manual_seed(0)
    model = stock_model(SMOLLM)
    model = (with_lora(model, spread=0.01) if lora else model).to(device).train()
    text = " ".join(f"Clause {number}: the tenant pays {number * 37} on the third." for number in range(14))
    ids = torch.tensor(AutoTokenizer.from_pretrained(SMOLLM)(text).input_ids, device=device)
    labels = ids.where(torch.arange(len(ids), device=device) > 70, -100)
    assert len(ids) > 3 * 64
    got = step(longspan.prepare(copy.deepcopy(model), tile_size=64), input_ids=ids[None], labels=labels[None])
    assert_match(got, reference(model, [(ids, labels)]))
