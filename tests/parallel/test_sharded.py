"""A prepared model that the user shards with FSDP2 or DeepSpeed. The ranks' rows have different numbers of tiles."""

import copy
import os
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import longspan
from longspan import Refused
from tests.helpers import assert_match, random_ids, reference, tiny_model
from tests.ranks import in_group

CASES = [(None, False), (None, True), ({}, False), ({"modules_to_save": ["lm_head"]}, False)]


def rows_and_reference(model, device):
    """Return this rank's batch, and the stock model's loss and gradients for both ranks' rows.

    FSDP2 and DeepSpeed average gradients over the two ranks, so each rank's loss is doubled.
    """
    rows = [(ids := random_ids(length, seed=length, device=device), ids) for length in (29, 6)]
    ids = rows[dist.get_rank()][0][None]
    return {"input_ids": ids, "labels": ids, "num_items_in_batch": 33 / 2}, reference(copy.deepcopy(model), rows)


def mean(loss):
    dist.all_reduce(total := loss.detach().clone())
    return total.item() / 2


def under_fsdp(device):
    mesh = init_device_mesh(device.type, (2,))
    for lora, tied in CASES:
        model = tiny_model(lora=lora, device=device, tie_word_embeddings=tied)
        batch, wanted = rows_and_reference(model, device)
        seen = []
        layers = model.get_decoder().layers
        layers[0].register_forward_hook(lambda _, args, output, seen=seen: seen.append(output.shape[-1]))
        for unit in (*layers, longspan.prepare(model, tile_size=8)):
            fully_shard(unit, mesh=mesh)
        (loss := model(**batch).loss).backward()
        found = {name: x.grad.full_tensor() for name, x in model.named_parameters() if x.grad is not None}
        assert_match((mean(loss), found), wanted)
        assert set(seen) == {32}  # a user's own hook still sees hidden states

    model = longspan.prepare(tiny_model(device=device), tile_size=8)
    for unit in (model.model.embed_tokens, *model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    with pytest.raises(Refused, match="Embedding is an FSDP2 unit of its own"):
        model(**batch)


@pytest.mark.ranks
def test_fsdp2_gives_the_stock_gradients():
    in_group(2, under_fsdp)


def under_deepspeed(device):
    os.environ["DS_ACCELERATOR"] = device.type
    import deepspeed

    # Skip DeepSpeed's shared-memory op for CPUs, which takes minutes to compile. `import_module` is needed because the
    # attribute `deepspeed.comm.torch` is PyTorch itself.
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    for stage in (2, 3):
        for lora, tied in CASES[1:]:
            model = tiny_model(lora=lora, device=device, tie_word_embeddings=tied, num_hidden_layers=3)
            batch, wanted = rows_and_reference(model, device)
            trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
            config = {
                "train_micro_batch_size_per_gpu": 1,
                "gradient_accumulation_steps": 2,
                "gradient_clipping": 0,
                "zero_allow_untested_optimizer": True,
                "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000}
                | ({"stage3_param_persistence_threshold": 40} if stage == 3 else {}),
            }
            optimizer = torch.optim.SGD(trained.values(), lr=0.0)
            longspan.prepare(model, tile_size=8, keep_inputs=1 if lora == {} else "auto")
            engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
            for call in range(4):  # two steps, because ZeRO-3 plans its second step from a trace of the first
                engine.backward(loss := engine(**batch).loss)
                if call % 2:
                    found = {name: deepspeed.utils.safe_get_full_grad(x) for name, x in trained.items()}
                    assert_match((mean(loss), found), wanted)
                engine.step()
            assert stage == 2 or model.get_decoder().layers[0].mlp.up_proj.weight.numel() == 0


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
@pytest.mark.ranks
@pytest.mark.exhaustive
def test_deepspeed_zero_2_and_3_give_the_stock_gradients():
    in_group(2, under_deepspeed)
