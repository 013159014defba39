"""Indexed sparse attention in the engine. `test_families.py` and `test_shared_prefix.py` run its families too."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from longspan import Refused
from longspan.attention import sparse
from longspan.attention.sparse import SparseKernel
from longspan.engine.hf import indexer
from longspan.engine.offload.store import Store
from tests.engine.test_decoder import decoder_for, follow_ups
from tests.engine.test_families import some_rows
from tests.families import family_model
from tests.helpers import Shapes, assert_match, batch_of, random_ids, reference, step, tiled


@contextmanager
def as_on_long_rows(workspace=400):
    """Make short rows take the code paths of long ones: gathered keys, and an indexer that works in pieces."""
    with (
        mock.patch.object(sparse, "_GATHER_COST", 0),
        mock.patch.object(indexer, "_SHORT", 3),
        mock.patch.object(SparseKernel, "workspace", return_value=workspace),
    ):
        yield


@pytest.mark.parametrize("family", ["qwen4_text", "deepseek_v32"])
def test_gradients_and_replies_match_in_small_blocks_and_streamed_pages(device, family, tmp_path):
    model, rows = family_model(family, device=device), some_rows(device)
    with as_on_long_rows(), mock.patch("longspan.engine.settings.PAGE", 8):
        prepared = tiled(model, 8, offload="disk", stream_kv=True, offload_dir=tmp_path)
        assert_match(step(prepared, **batch_of(rows, "packed")), reference(model, rows))
        follow_ups(model, decoder_for(model, 4))


def test_no_tensor_grows_with_the_length_times_the_tile():
    def largest(length):
        ids = random_ids(1, length)
        with as_on_long_rows(2**14), Shapes() as shapes:
            step(tiled(family_model("deepseek_v32", True, num_hidden_layers=1), 100), input_ids=ids, labels=ids)
        return max(shape.numel() for shape in shapes.seen)

    assert largest(600) == 600 * 4 * 16  # the keys


def test_an_indexer_runs_once_and_a_selection_that_layers_share_is_stored_once():
    model, ids = tiled(family_model("glm_moe_dsa"), 8, keep_attention=False), random_ids(1, 24)
    projected = []
    model.model.layers[0].self_attn.indexer.wk.register_forward_pre_hook(lambda _, x: projected.append(x[0].shape[1]))
    with mock.patch.object(Store, "put", autospec=True, side_effect=Store.put) as put:
        step(model, input_ids=ids, labels=ids)
    assert sum(projected) == 24
    stored = {call.args[1][:2] for call in put.call_args_list if not call.args[2].is_floating_point()}
    assert stored == {("selection", 0), ("selection", 2)}
    assert not put.call_args.args[0]._entries


def test_dropout_on_selected_keys_is_refused():
    ids = random_ids(1, 12)
    with pytest.raises(Refused, match="Set attention_dropout to 0"):
        tiled(family_model("deepseek_v32", attention_dropout=0.1), 8)(input_ids=ids, labels=ids)


def test_in_bf16_it_is_as_near_to_fp32_as_the_stock_model(device):
    """Every key is selected here, because otherwise rounding to bf16 would change which keys are selected."""
    model, rows = family_model("qwen4_text", device=device, indexer_budget=30), some_rows(device)
    exact, half = reference(model, rows)[1], family_model("qwen4_text", device=device, indexer_budget=30).bfloat16()

    def error(found):
        return torch.stack([(found[name] - x).norm() for name, x in exact.items()]).norm()

    with as_on_long_rows(2**14):
        assert error(step(tiled(half, 8), **batch_of(rows, "packed"))[1]) < 2 * error(reference(half, rows)[1])
