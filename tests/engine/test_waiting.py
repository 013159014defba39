"""Between a call's first tile and its last gradient, the CPU never waits for the GPU."""

import copy
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from longspan.engine import engine
from longspan.engine.offload import copy_stream
from longspan.engine.offload.tiers import HostTier
from longspan.engine.prepare import attach, engine_of
from longspan.engine.tiled.stock_layer import StockLayer
from tests.families import family_model
from tests.helpers import assert_match, batch_of, random_ids, reference, step, tiled
from tests.ranks import in_group

# Ops that make the CPU wait: they read a tensor's value, or their result's size depends on its values.
OPS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive", "_coalesce"}
METHODS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__"}


@contextmanager
def waits():
    found = Counter()

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            name = func._schema.name.removeprefix("aten::")
            is_masked = name in ("index", "index_put_") and any(
                x is not None and x.dtype == torch.bool for x in args[1]
            )
            found.update([name] * (name in OPS or is_masked))
            return func(*args, **kwargs or {})

    class Methods(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in METHODS:
                found.update([func.__name__])
            return func(*args, **kwargs or {})

    with Ops(), Methods():
        yield found


def waits_of_a_call(model, device):
    rows = [(ids := random_ids(length, seed=length, device=device), ids) for length in (25, 14)]
    step(model, **batch_of(rows, "packed"))  # the kernel's self-check waits, once
    counted, run_stages = Counter(), engine.run_stages

    def watched(*arguments):
        with waits() as found:
            output = run_stages(*arguments)
            output.value.backward()
        counted.update(found)
        return output

    with mock.patch.object(engine, "run_stages", watched):
        model(**batch_of(rows, "packed"))
    return counted


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("tile", [8, 64])
def test_no_tile_waits(device, family, lora, tile):
    assert not waits_of_a_call(tiled(family_model(family, lora, device), tile), device)


def test_no_tile_waits_for_the_host_tier(device):
    with mock.patch.object(copy_stream.Copier, "has_host", True), mock.patch("longspan.engine.settings.PAGE", 16):
        model = tiled(family_model("llama", True, device), 8, offload="cpu", stream_kv=True)
        with mock.patch.object(HostTier, "read", autospec=True, side_effect=HostTier.read) as read:
            assert not waits_of_a_call(model, device)
    assert read.called


def waits_on_a_rank(device):
    """Return a rank's waits with the settings of `sft`, which sums gradients over the ranks once a step."""
    model = tiled(family_model("llama", True, device), 8, group=dist.group.WORLD)
    engine = engine_of(model)
    attach(model, replace(engine, parallelism=replace(engine.parallelism, sums=False)))
    return waits_of_a_call(model, device)


@pytest.mark.ranks
def test_no_tile_waits_across_ranks():
    assert not any(in_group(2, waits_on_a_rank))


def test_linear_attention_waits_once_a_tile_and_not_in_its_layers(device):
    """The waits come from transformers, which reads the padding mask before the first layer."""
    assert waits_of_a_call(tiled(family_model("qwen3_5_text", True, device), 8), device)["_local_scalar_dense"] <= 5


def test_a_wait_would_be_seen(device):
    model = tiled(family_model("llama", device=device), 8)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out.abs().max().item() and None)
    assert waits_of_a_call(model, device)["_local_scalar_dense"] == 2 * 5


@pytest.mark.parametrize(("settings", "runs"), [({}, 2), ({"offload": "disk"}, 6), ({"keep_attention": False}, 6)])
def test_a_call_of_one_tile_recomputes_nothing_unless_it_is_asked_to_save_memory(settings, runs):
    model, ids = family_model("llama", lora=True), random_ids(30)
    with mock.patch.object(StockLayer, "_call", autospec=True, side_effect=StockLayer._call) as run:
        found = step(tiled(copy.deepcopy(model), "auto", **settings), input_ids=ids[None], labels=ids[None])
    assert_match(found, reference(model, [(ids, ids)]))
    assert run.call_count == runs


@pytest.mark.simulated
@pytest.mark.parametrize("settings", [{}, {"keep_layers": 1}, {"offload": "cpu", "offload_weights": True}], ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_moe"])
def test_with_its_labels_on_the_host_a_whole_call_never_waits_not_even_for_a_copy(card, family, settings):
    """This mimics `sft`, which finds shared prefixes while the ids are still on the CPU."""
    model = tiled(family_model(family, True, "cuda").bfloat16(), 8, share_prefix=False, **settings)
    batch = batch_of([(ids := random_ids(length, seed=length), ids) for length in (25, 14)], "packed")
    batch["input_ids"] = batch["input_ids"].cuda()
    model(**batch).loss.backward()  # the kernels' self-checks wait, once
    before = card.waits
    model(**batch, num_items_in_batch=100).loss.backward()
    assert card.waits == before
