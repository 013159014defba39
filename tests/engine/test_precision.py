"""In half precision, tiles may add only a little to the error that the stock model has against fp32."""

import copy

import pytest
import torch

from longspan.engine.tiled.heads import first_guesses
from tests.helpers import gradients, random_ids, reference, relative_error, tiled, tiny_model


def scaled_gradients(model, ids, scale, autocast=None):
    with torch.autocast(ids.device.type, autocast, enabled=autocast is not None):
        loss = model(input_ids=ids[None], labels=ids[None]).loss
    (loss * scale).backward()
    return {name: gradient.float() / scale for name, gradient in gradients(model).items()}


def errors(model, ids, tile, dtype, scale=1.0, autocast=False):
    """Return the tiled and the stock gradient's error against fp32. All three runs use the same rounded weights."""
    model = model.to(dtype).float()
    _, exact = reference(model, [(ids, ids)])
    stock = copy.deepcopy(model)
    if not autocast:
        for parameter in stock.parameters():
            parameter.data = parameter.data.to(dtype)
    stock.set_attn_implementation("sdpa")
    both = tiled(stock, tile), stock
    return [relative_error(scaled_gradients(each, ids, scale, dtype if autocast else None), exact) for each in both]


@pytest.mark.slow
def test_bf16_error_does_not_grow_over_256_tiles(device):
    model = tiny_model("llama", initializer_range=0.02, max_position_embeddings=1024, device=device)
    ours, stock = errors(model, random_ids(1024, device=device) % 8, 4, torch.bfloat16)
    assert ours <= 1.5 * stock


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_half_precision(device, dtype, autocast, lora):
    model = tiny_model(lora=lora, initializer_range=0.1, device=device)
    ours, stock = errors(model, random_ids(96, device=device), 16, dtype, 1024.0, autocast)
    assert ours <= 1.5 * stock


def test_fp16_loss_scale_rescues_gradients_that_would_underflow(device):
    model, ids = tiny_model(device=device).half().float(), random_ids(40, device=device)
    _, exact = reference(model, [(ids, ids)])
    prepared = tiled(model.half(), 16)
    (prepared(input_ids=ids[None], labels=ids[None], num_items_in_batch=39 * 2**24).loss * 2**24).backward()
    assert relative_error(gradients(prepared), exact) < 0.02


def test_recomputation_runs_under_the_forwards_autocast(device):
    model, ids, seen = tiled(tiny_model(device=device), 4), random_ids(8, device=device), []
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    scaled_gradients(model, ids, 1.0, torch.bfloat16)
    assert seen == [torch.bfloat16] * 4


def test_the_first_guess_is_argmax_also_where_logits_tie(device):
    logits = torch.randint(50, (40, 384), generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    assert torch.equal(first_guesses(logits), logits.argmax(-1))
