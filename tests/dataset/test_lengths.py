"""Truncation and packing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import longspan
from longspan import Refused
from longspan.attention.cpu import CpuKernel
from tests.dataset.helpers import END, decoded, trained, turns
from tests.helpers import chat, read_log, reference, rows_of, stock_model, write_jsonl
from tests.ranks import on_ranks

DIGITS = "0123456789"


@pytest.mark.parametrize(("side", "kept"), [("left", "456789"), ("right", "012345"), ("middle", "012789")])
def test_that_side_of_the_longest_prompt_goes(load, side, kept):
    cases = [
        (chat("short", "A much longer reply.", DIGITS, "Yes."), turns("short", "A much longer reply.", kept, "Yes.")),
        (
            {"context": DIGITS, "question": "A longer question?", "answer": "Yes."},
            turns(f"{kept}\n\nA longer question?", "Yes."),
        ),
        ({"instruction": "Sum.", "input": DIGITS, "output": "45"}, turns(f"Sum.\n{kept}", "45")),
        ({"text": DIGITS}, f"<s>{kept}{END}"),
    ]
    for record, want in cases:
        (whole,) = load([record]).train
        data = load([record], max_length=len(whole) - 4, truncation_strategy=side)
        assert decoded(data.train[0]) == want
        assert f"Cut the {side} of 1 of 1 row over max_length {len(whole) - 4} (4 tokens)" in data.notices[0]
    tokens = {"input_ids": list(range(10, 22)), "labels": [-100] * 10 + [20, 21]}
    (row,) = load([tokens], max_length=8, truncation_strategy=side).train
    assert row.ids.tolist() == [*(10 + int(digit) for digit in kept), 20, 21]


def test_several_long_prompts_are_cut_to_one_length(load):
    record = chat("a" * 50, "1", "ask", "2", "b" * 40, "3")
    (row,) = load([record], max_length=len(load([record]).train[0]) - 70, truncation_strategy="left").train
    assert decoded(row) == turns("a" * 10, "1", "ask", "2", "b" * 10, "3")


@pytest.mark.parametrize(("strategy", "message"), [("left", "never cut"), ("split", "never cut")])
def test_a_reply_is_never_cut(load, strategy, message):
    with pytest.raises(Refused, match=f"line 1 .*{message}"):
        load([chat("a" * 10, "b" * 50)], max_length=60, truncation_strategy=strategy)


TEXT = st.text("ab 租é😀\n", min_size=1, max_size=60).filter(str.strip)


@settings(max_examples=80)
@given(
    texts=st.lists(st.tuples(TEXT, st.booleans()), min_size=1, max_size=5),
    limit=st.integers(45, 120),
    strategy=st.sampled_from(["delete", "left", "right", "middle", "split"]),
)
@pytest.mark.slow
def test_tokens_in_are_tokens_kept_and_tokens_reported(load, texts, limit, strategy):
    records = [{"text": x} if plain or strategy == "split" else chat(x, "Yes.") for x, plain in [("a", True), *texts]]
    whole, data = load(records).train, load(records, max_length=limit, truncation_strategy=strategy)
    tally, kept = data.found.tally, sum(map(len, data.train))
    assert sum(map(len, whole)) == tally.tokens_read == kept + tally.tokens_cut + tally.tokens_deleted
    assert (max(map(len, data.train)) <= limit, tally.tokens_kept) == (True, kept)
    assert tally.rows_cut + tally.rows_split + tally.rows_deleted == sum(len(row) > limit for row in whole)
    assert bool(data.notices) == any(len(row) > limit for row in whole)
    if strategy == "split":
        assert np.array_equal(*(np.concatenate([row.ids for row in rows]) for rows in (whole, data.train)))
        assert all(row.trained for row in data.train)
    else:
        assert all("\ufffd" not in decoded(row) for row in data.train)
        assert all(trained(row) == ["Yes." + END] for row in data.train if "user" in decoded(row))


@settings(max_examples=30)
@given(lengths=st.lists(st.integers(2, 30), min_size=1, max_size=30))
def test_packs_hold_every_row_once_and_at_most_one_is_half_empty(load, lengths):
    packs = load([{"input_ids": [at] * length} for at, length in enumerate(lengths)], max_length=30, packing=True).train
    found = [part for pack in packs for part in np.split(pack.ids, np.flatnonzero(pack.positions == 0)[1:])]
    assert sorted(part.tolist() for part in found) == [[at] * length for at, length in enumerate(lengths)]
    assert [(len(pack), pack.trained) for pack in packs] == list(zip(packs.lengths, packs.trained, strict=True))
    assert max(packs.lengths) <= 30
    assert sum(packs.lengths <= 15) <= 1


def train(options):
    return longspan.sft(**options)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.ranks
def test_packed_training_matches_the_stock_model_on_each_row_alone(options, ranks):
    records = [chat("Clause. " * x, f"{x} days.") for x in (1, 9, 4)] + [{"text": "Plain. " * x} for x in (1, 7, 3)]
    write_jsonl(options["dataset"], [*records, {"input_ids": [5]}])
    options |= {"tuner_type": "full", "optim": "sgd", "max_grad_norm": 0, "weight_decay": 0, "max_steps": 1}
    options |= {"learning_rate": 1, "val_dataset": options["dataset"], "eval_on_start": True, "tile_size": 16}
    model = stock_model(options["model"])
    loss, gradients = reference(model, rows_of(options))
    options |= {"packing": True, "max_length": 150, "per_device_train_batch_size": 2, "sequence_parallel_size": ranks}
    result = train(options) if ranks == 1 else on_ranks(ranks, train, options)[0]
    (line,), tuned = read_log(result.output_dir), stock_model(result.checkpoint)
    assert [line["loss"], read_log(result.output_dir, "eval_loss")[0]["eval_loss"]] == pytest.approx(
        [loss] * 2, abs=1e-4
    )
    for name, gradient in gradients.items():
        assert (model.get_parameter(name) - tuned.get_parameter(name) - gradient).norm() <= 1e-4 * gradient.norm()


@pytest.mark.parametrize("changes", [{"packing": True, "max_length": 200}, {"per_device_train_batch_size": 3}], ids=str)
def test_no_attention_is_computed_between_rows_or_for_padding(options, monkeypatch, changes):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    lengths, pairs, forward = (70, 9, 40), [], CpuKernel.forward
    write_jsonl(options["dataset"], [{"input_ids": [length] * length} for length in lengths])

    def counted(kernel, q, k, v, causal, scale):
        pairs.append(len(q) * (len(q) + 1) // 2 if causal else len(q) * len(k))
        return forward(kernel, q, k, v, causal, scale)

    rows_of(options)  # the kernel's self-check
    monkeypatch.setattr(CpuKernel, "forward", counted)
    longspan.sft(**options | changes | {"max_steps": 1})
    assert sum(pairs) == 2 * sum(length * (length + 1) // 2 for length in lengths)  # in two layers


def test_the_pieces_of_a_text_are_held_out_together(load):
    data = load([{"text": x * 50} for x in "abcd"], max_length=10, truncation_strategy="split", split_dataset_ratio=0.5)
    train, validation = ({row.place for row in rows} for rows in (data.train, data.validation))
    assert (len(train), len(validation), train & validation) == (2, 2, set())
