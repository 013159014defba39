"""Linear attention and Mamba-2 modules (mixers), split by heads among ranks."""

from unittest import mock

import pytest
import torch.distributed as dist

from longspan.engine.hf import mixer_heads, recurrence
from longspan.engine.hf.recurrence import mixers_of
from tests.engine.test_shared_prefix import check_tree
from tests.families import family_model
from tests.helpers import tiled
from tests.ranks import in_group

pytestmark = pytest.mark.ranks
FAMILIES = ["qwen3_5_text", "nemotron_h", "qwen3_next", "qwen3_5_moe_text", "qwen4_text", "qwen4_moe_text"]
FAMILIES += ["qwen4_exp_text"]


def heads_of_states(device, families):
    """For each family, how many heads its recurrent states have on this rank."""
    found, update = {}, recurrence._Carry.update_recurrent_state
    for number, family in enumerate(families):
        mode, model = ["auto", "gather"][number % 2], family_model(family, number % 2, device)
        tiled(model, 4)  # run any self-check now, so that the spy does not record its unsplit heads
        with mock.patch.object(recurrence._Carry, "update_recurrent_state", autospec=True, side_effect=update) as spy:
            check_tree(model, number, device, group=dist.group.WORLD, sequence_parallel_mode=mode)
        found[family] = {call.args[1].shape[1] for call in spy.call_args_list}
    return found


def test_every_layout_is_tested():
    layers = (layer for family in FAMILIES for layer in family_model(family).model.layers)
    assert mixer_heads.LAYOUTS.keys() <= {type(mixer).__name__ for layer in layers for mixer in mixers_of(layer)}


def test_each_of_two_ranks_runs_its_own_heads_also_where_they_divide_unevenly():
    halves = {family: {2} for family in FAMILIES}
    assert in_group(2, heads_of_states, FAMILIES) == [halves, halves | {"nemotron_h": {4}}]


@pytest.mark.parametrize(("ranks", "heads"), [(4, [2] * 4), pytest.param(3, [4] * 3, marks=pytest.mark.exhaustive)])
def test_with_more_ranks_than_key_heads_teams_repeat_the_work(ranks, heads):
    assert in_group(ranks, heads_of_states, ["qwen4_text"]) == [{"qwen4_text": {x}} for x in heads]
