"""How much the engine allocates, and that it frees all of it."""

import gc
import weakref

import pytest
import torch

from longspan.batch.row import Row
from longspan.engine.offload.store import Store
from longspan.engine.prepare import run
from longspan.engine.tiled.heads import CrossEntropy
from longspan.engine.token_batch import TokenBatch
from tests.helpers import VOCABULARY, Shapes, assert_match, random_ids, reference, step, tiled, tiny_model


@pytest.mark.parametrize("training", [True, False])
def test_nothing_is_length_by_length_or_length_by_vocabulary(device, training):
    length = 400
    model, ids = tiled(tiny_model(device=device), 40), random_ids(1, length, device=device)
    model(ids, labels=ids)  # run the kernel's self-check now, so that its tensors are not counted
    with Shapes() as shapes, torch.set_grad_enabled(training):
        loss = model(ids, attention_mask=torch.ones_like(ids), labels=ids).loss
        if training:
            loss.backward()
    assert max(shape.numel() for shape in shapes.seen) <= length * 4 * 8  # one layer's keys, at most at query width


def test_the_embedding_gradient_is_allocated_once():
    model, ids = tiled(tiny_model(), 4), random_ids(1, 40)
    model.lm_head.requires_grad_(False)
    with Shapes() as shapes:
        model(ids, labels=ids).loss.backward()
    assert shapes.seen.count((VOCABULARY, 32)) == 1


@pytest.fixture
def stored(monkeypatch):
    """Yield a function that counts the bytes of stored tensors that are still alive. The garbage collector is off."""
    storages, put = [], Store.put

    def watched(store, key, tensor, often=False):
        if type(store) is Store:  # ignore the store of a planner's trace
            storages.append(weakref.ref(tensor.untyped_storage()))
        put(store, key, tensor, often)

    monkeypatch.setattr(Store, "put", watched)
    gc.disable()
    yield lambda: sum(storage.nbytes() for storage in {ref() for ref in storages} if storage is not None)
    gc.enable()


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
@pytest.mark.parametrize("keep", [True, False])
def test_the_store_empties_after_backward_and_when_a_loss_is_dropped(device, stored, lora, keep):
    model, ids = tiled(tiny_model(lora=lora, device=device), 8, keep_attention=keep), random_ids(1, 30, device=device)
    loss = model(ids, labels=ids).loss
    inputs_and_gradient, attention = 3 * 32, 2 * (32 + 4)
    assert stored() == 30 * 4 * (inputs_and_gradient + keep * attention)
    loss.backward()
    assert stored() == 0
    loss = model(ids, labels=ids).loss
    del loss
    assert stored() == 0
    with torch.no_grad():
        model(ids, labels=ids)
    assert stored() == 0


@pytest.mark.parametrize("failing_call", [2, 6], ids=["forward", "backward"])
def test_an_error_frees_the_store_and_leaves_the_model_whole(device, stored, failing_call):
    stock, ids = tiny_model(device=device), random_ids(32, device=device)
    model, calls = tiled(stock, 8), []
    parameters = list(model.parameters())

    def fail(*_):
        calls.append(None)
        if len(calls) == failing_call:
            raise torch.OutOfMemoryError("planted")

    model.model.layers[1].mlp.register_forward_hook(fail)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        model(ids[None], labels=ids[None]).loss.backward()
    assert caught.traceback
    # The traceback holds only the failed tile: its input, attention's output and LSE.
    assert stored() <= 8 * 4 * (32 + 32 + 4)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert model.config._attn_implementation == "eager"
    model.zero_grad()
    assert_match(step(model, input_ids=ids[None], labels=ids[None]), reference(stock, [(ids, ids)]))


def test_attention_results_and_an_input_are_dropped_when_memory_is_short(device, stored, monkeypatch):
    model, ids = tiled(tiny_model(device=device), 8, offload="none"), random_ids(1, 30, device=device)
    sizes = []
    for free in (2**30, 2**10):
        monkeypatch.setattr("longspan.utils.devices.free_memory", lambda _, free=free: free)
        loss = model(ids, labels=ids).loss
        sizes.append(stored())
        loss.backward()
    assert sizes[0] - sizes[1] == 30 * 4 * (2 * (32 + 4) + 32)


def test_progress_rises_to_one_tile_by_tile(device):
    model, ids, shares = tiled(tiny_model(device=device), 8), random_ids(1, 32, device=device), []
    row = Row(tokens := ids[0].int().cpu().numpy(), tokens, "")
    run(model, TokenBatch.from_rows([row]), CrossEntropy(31), shares.append).value.backward()
    assert shares == sorted(set(shares))
    assert len(shares) == 4 * (2 + 1 + 2)
    assert shares[-1] == pytest.approx(1)


def test_lora_makes_no_tensor_of_its_own_at_the_mlps_width(device):
    counts, ids = [], random_ids(1, 20, device=device)
    for lora in (None, {}):
        with Shapes() as shapes, torch.no_grad():
            tiled(tiny_model(lora=lora, device=device), 20, use_liger_kernel=False)(input_ids=ids, labels=ids)
        counts.append(shapes.seen.count((20, 48)))
    assert counts == [2 * 2] * 2  # gate and up, in two layers


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_recomputation_skips_the_mlps_last_product(device, lora):
    ids, counts = random_ids(1, 20, device=device), []
    for hooked in (True, False):
        model = tiled(tiny_model(lora=lora, device=device), 8)
        if hooked:
            model.get_decoder().layers[0].register_forward_hook(lambda *_: None)
        loss = model(input_ids=ids, labels=ids).loss
        with Shapes() as shapes:
            loss.backward()
        counts.append(shapes.products)
    assert counts[0] - counts[1] == 3  # one for each tile


def test_lora_adds_its_input_gradient_in_place(device):
    model, ids = tiled(tiny_model(lora={"target_modules": ["down_proj"]}, device=device), "auto"), random_ids(1, 20)
    loss = model(input_ids=ids.to(device), labels=ids).loss
    with Shapes() as shapes:
        loss.backward()
    assert sum(shape.numel() == 20 * 48 for shape in shapes.seen) == 1  # the first layer's input needs none
