"""Prefix sharing in the commands: the steps are the same as without it, but fewer tokens are computed."""

import json
import random
import shutil
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import longspan
from longspan import Refused, data, evaluate, plan
from longspan.batch.row import Row
from longspan.dataset.sharing.calls import SharingRules, plan_calls
from longspan.dataset.sharing.groups import connected
from longspan.engine.planner.choose import Planner
from longspan.train.setup import set_up
from longspan.ui.check import describe_plan
from tests.families import family_model
from tests.helpers import assert_match, read_log, reference, rows_of, stock_model, tiny_model, write_jsonl
from tests.ranks import on_ranks

DOCUMENT, OWN = 80, 6


def records(counts, length=DOCUMENT, system=0):
    """Shuffled rows, with `counts[n]` questions on document n. The token after the system prompt is n."""
    draw, rows = random.Random(0), []
    for number, count in enumerate(counts):
        document = [90] * system + [number, *(draw.randrange(90) for _ in range(length - 1))]
        for question in range(count):
            ids = [*document, question, *(draw.randrange(90) for _ in range(OWN - 1))]
            rows.append({"input_ids": ids, "labels": [-100] * (len(document) - 3) + ids[len(document) - 3 :]})
    draw.shuffle(rows)
    return rows


@pytest.fixture
def shared(options):
    """Options for one step of plain gradient descent, so that the change in the weights gives the gradient."""
    write_jsonl(options["dataset"], records([5, 2, 1]))
    descent = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "weight_decay": 0, "tuner_type": "full"}
    return options | descent | {"max_steps": 1, "gradient_accumulation_steps": 8}


def with_model(options, model):
    model.save_pretrained(folder := options["output_dir"].with_name("model"))
    return options | {"model": folder}


def step_taken(options):
    before, run = stock_model(options["model"]), options["output_dir"]
    after = dict(stock_model(run / "checkpoint-1").named_parameters())
    return read_log(run)[0]["loss"], {name: (x - after[name]).detach() for name, x in before.named_parameters()}


def check_step(options, rows):
    assert_match(step_taken(options), reference(stock_model(options["model"]), rows))
    return read_log(options["output_dir"])[0]["computed_share"]


ALL, ONCE = 8 * (DOCUMENT + OWN), 3 * DOCUMENT + 8 * OWN


@pytest.mark.parametrize(
    ("more", "computed"),
    [
        ({}, ONCE),
        ({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}, ONCE),
        ({"packing": True, "max_length": 200}, ONCE),
        ({"share_prefix": False}, ALL),
    ],
    ids=str,
)
def test_a_step_is_that_of_its_rows_one_by_one(shared, more, computed, capsys):
    longspan.sft(**shared | more)
    assert check_step(shared, rows_of(shared)) == computed / ALL
    printed = capsys.readouterr().out
    assert ("(42% computed)" in printed, "42% of the tokens" in printed) == (computed < ALL, True)


def test_a_tree_that_does_not_fit_is_split(shared):
    with mock.patch.object(Planner, "holds_tree", lambda _, __, tokens, *___: tokens <= DOCUMENT + 3 * OWN):
        longspan.sft(**shared)
    assert check_step(shared, rows_of(shared)) == (ONCE + DOCUMENT) / ALL


def _train(options):
    longspan.sft(**options)


@pytest.mark.ranks
@pytest.mark.parametrize(
    "layout",
    [
        {"shard": "full", "gradient_accumulation_steps": 4},
        pytest.param({"tp_size": 2}, marks=pytest.mark.exhaustive),
        pytest.param({"sequence_parallel_size": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_on_two_ranks(shared, layout):
    on_ranks(2, _train, shared | layout)
    assert check_step(shared, rows_of(shared)) == ONCE / ALL


@pytest.mark.parametrize("batch", [1, 2])
def test_each_batch_keeps_its_own_balance_loss(shared, batch):
    options = with_model(shared, family_model("qwen3_moe", router_aux_loss_coef=2.0)) | {"router_aux_loss_coef": 2.0}
    options |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 8 // batch}
    longspan.sft(**options)
    apart = options | {"output_dir": options["output_dir"].with_name("stock"), "engine": "stock"}
    longspan.sft(**apart)
    assert_match(step_taken(options), step_taken(apart))
    assert read_log(options["output_dir"])[0]["computed_share"] == ONCE / ALL


def test_rows_with_other_frequencies_run_apart(shared, capsys):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    options = with_model(shared, tiny_model("llama", max_position_embeddings=40, rope_parameters=rope))
    ids = records([3])
    ids[0] = {name: column + [7] * 30 for name, column in ids[0].items()}
    write_jsonl(options["dataset"], ids)
    longspan.sft(**(options := options | {"max_length": 200}))
    assert check_step(options, sorted(rows_of(options), key=lambda row: len(row[0]))) == (92 + 116) / (2 * 86 + 116)
    assert "rows with different RoPE cannot share" in " ".join(capsys.readouterr().out.split())


def test_validation_and_eval_share_too(shared, tmp_path):
    seen, lengths = [], Planner.choose

    def watching(self, spec, tokens, *others, **named):
        seen.append(tokens)
        return lengths(self, spec, tokens, *others, **named)

    run = longspan.sft(**shared, val_dataset=shared["dataset"], per_device_eval_batch_size=1)
    with mock.patch.object(Planner, "choose", watching):
        found = evaluate(
            model=run.checkpoint, val_dataset=shared["dataset"], tasks="loss", output_dir=tmp_path / "eval"
        )
    wanted = reference(stock_model(run.checkpoint), rows_of(shared))[0]
    assert (found["loss"], read_log(run.output_dir, "eval_loss")[0]["eval_loss"]) == pytest.approx(
        [wanted] * 2, abs=1e-4
    )
    assert (found["tokens"], max(seen)) == (8 * (3 + OWN), DOCUMENT + 5 * OWN)


def as_rows(found):
    return [Row(*(np.array(column, np.int32) for column in each.values()), "") for each in found]


@pytest.mark.parametrize(
    ("counts", "groups", "loads"),
    [([40, 1, 1, 1], 2, [252, 326]), ([16], 4, [104] * 4), ([2, 2, 2], 2, [178, 178]), ([2, 2], 2, [92, 92])],
)
def test_groups_are_balanced_by_what_they_compute(counts, groups, loads):
    hands = plan_calls(as_rows(records(counts)), 1, groups, SharingRules())
    assert sum(len(call.rows) for hand in hands for call in hand) == sum(counts)
    assert max(sum(call.computed for call in hand) for hand in hands) <= max(loads)


def test_a_short_system_prompt_changes_no_call():
    rows = as_rows(records([1] * 6, length=300, system=40))
    assert [call.batches for call in plan_calls(rows, 2, 1, SharingRules())[0]] == [None] * 3


def documents_of(rows, at=0):
    return [int(row.ids[at]) for row in rows]


@pytest.mark.parametrize("system", [0, 300])
def test_grouping_fills_steps_with_whole_documents(options, system):
    write_jsonl(options["dataset"], records([4, 2, 2, 8, 3, 1, 1], system=system))
    steps = set_up(options | {"group_by_prefix": True, "gradient_accumulation_steps": 4}).steps
    epochs = [[documents_of(steps.rows(6 * epoch + step), system) for step in range(6)] for epoch in range(2)]
    for epoch in epochs:
        assert list(map(len, epoch)) == [4, 4, 4, 4, 4, 1]
        assert Counter(x for step in epoch for x in step) == dict(enumerate([4, 2, 2, 8, 3, 1, 1]))
        assert sum(len(set(step)) for step in epoch) <= 9
    assert epochs[0] != epochs[1]


def test_repeats_of_a_row_are_not_gathered_in_one_step(options):
    write_jsonl(options["dataset"], records([2, 2]))
    steps = set_up(options | {"dataset": f"{options['dataset']}#12", "group_by_prefix": True}).steps
    assert all(len({row.ids.tobytes() for row in steps.rows(step)}) == 2 for step in range(6))


def test_a_chain_of_keys_is_one_group():
    rows, keys = np.array([5, 3, 3, 4, 4, 0, 1]), np.array([7, 7, 8, 8, 9, 9, 2])
    assert connected(6, rows, keys).tolist() == [0, 1, 2, 0, 0, 0]


def test_a_grouped_run_resumes_exactly(options):
    write_jsonl(options["dataset"], records([3, 2, 3]))
    run = longspan.sft(**options | {"group_by_prefix": True, "max_steps": 6, "save_steps": 3}).output_dir
    wanted = load_file(run / "checkpoint-6/adapter_model.safetensors")
    shutil.rmtree(run / "checkpoint-6")
    with pytest.raises(Refused, match="--group_by_prefix is False"):
        longspan.sft(resume_from_checkpoint=run / "checkpoint-3", group_by_prefix=False)
    found = load_file(
        longspan.sft(resume_from_checkpoint=run / "checkpoint-3").checkpoint / "adapter_model.safetensors"
    )
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)


@pytest.mark.slow
def test_data_plan_and_the_page_show_the_saving(options, capsys):
    write_jsonl(options["dataset"], records([4] * 12))
    asked = {name: options[name] for name in ("model", "dataset")} | {"gradient_accumulation_steps": 4}
    best = (DOCUMENT + 4 * OWN) / (4 * (DOCUMENT + OWN))
    for command in (data, plan):
        found = command(**asked, group_by_prefix=False)
        assert found["computed_share"] > 0.7 > found["computed_share_if_grouped"] == best
        assert "with --group_by_prefix true, 30%" in " ".join(capsys.readouterr().out.split())
    assert "about 30% of the tokens would be computed" in describe_plan(json.loads(json.dumps(found)), "")
    found = plan(**asked)
    assert (found["largest_tree"], found["step_seconds"]) == (104, pytest.approx(4 * best * found["call_seconds"]))
    assert "only about 30% of their tokens" in describe_plan(found, "")
