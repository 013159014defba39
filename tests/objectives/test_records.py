"""The layouts of preference data, and what is wrong with a bad pair."""

import re

import pytest

from longspan import Refused
from tests.dataset.helpers import END, decoded, trained, turns
from tests.helpers import chat

USER, GOOD = chat("Ask.", "Yes.")["messages"]
BAD = GOOD | {"content": "No."}
PLAIN = {"prompt": "Ask.", "chosen": "Yes.", "rejected": "No."}
SYSTEM = {"role": "system", "content": "Be exact."}
IDS = {"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3]}
SHARE_GPT = {"conversations": [{"from": "human", "value": "Ask."}]}


@pytest.mark.parametrize(
    "record",
    [
        PLAIN,
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "Ask.", "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [USER], "chosen": "Yes.", "rejected": "No."},
        {
            "prompt": "Ask.",
            "chosen": [USER, GOOD],
            "rejected": [USER, BAD],
            "messages": [USER, GOOD],
            "score_chosen": 9,
        },
        {"prompt": [USER], "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"conversation": [{"input": "Ask.", "output": "Yes."}], "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"chosen": "\n\nHuman: Ask.\n\nAssistant: Yes.", "rejected": "\n\nHuman: Ask.\n\nAssistant: No."},
        {"messages": [USER, GOOD], "rejected_response": "No."},
        {"messages": [USER, GOOD], "rejected_messages": [USER, BAD]},
        {"messages": [USER], "chosen": GOOD, "rejected": BAD},
        {"query": "Ask.", "response": "Yes.", "rejected_response": "No."},
        {"instruction": "Ask.", "input": "", "chosen": "Yes.", "rejected": "No."},
        SHARE_GPT | {"chosen": {"from": "gpt", "value": "Yes."}, "rejected": {"from": "gpt", "value": "No."}},
    ],
    ids=lambda record: "+".join(record),
)
def test_a_pair_is_one_prompt_with_two_replies(load, record):
    (pair,) = load([record], rlhf_type="dpo").train
    found = [(decoded(row), trained(row)) for row in pair.documents()]
    assert found == [(turns("Ask.", reply), [reply + END]) for reply in ("Yes.", "No.")]
    good, bad = load([record], rlhf_type="kto").train
    assert (good.is_desirable, trained(good), bad.is_desirable, trained(bad)) == (
        True,
        ["Yes." + END],
        False,
        ["No." + END],
    )


def test_only_what_follows_the_common_history_is_compared(load):
    record = chat("a", "Same.", "b", "Yes.", "c", "More.") | {
        "rejected_messages": chat("a", "Same.", "b", "No.")["messages"]
    }
    (pair,) = load([record], rlhf_type="dpo").train
    assert list(map(trained, pair.documents())) == [["Yes." + END, "More." + END], ["No." + END]]


@pytest.mark.parametrize(
    ("record", "before"),
    [
        ({"messages": [SYSTEM, *chat("Deed.", "Read.")["messages"]]}, ["Be exact.", "Deed.", "Read."]),
        ({"prompt": [SYSTEM, USER]}, ["Be exact."]),
    ],
)
def test_a_history_beside_whole_replies_comes_once(load, record, before):
    (pair,) = load([record | {"chosen": [USER, GOOD], "rejected": [USER, BAD]}], rlhf_type="dpo").train
    assert re.findall(r"\n([^<]+)<", decoded(pair.documents()[1])) == [*before, "Ask.", "No."]


def test_reasoning_is_the_chosen_replys_and_json_stays_text(load):
    record = {
        "prompt": "Ask.",
        "reasoning": "So.",
        "response": "Yes.",
        "rejected_response": '{"from": "a", "value": 3}',
    }
    chosen, rejected = map(trained, load([record], rlhf_type="dpo").train[0].documents())
    assert ("So." in chosen[0], rejected) == (True, [record["rejected_response"] + END])


def test_each_question_on_a_document_is_a_pair(load):
    record = {"document": "Deed.", "qas": [{"question": x, "chosen": "Yes.", "rejected": "No."} for x in "ab"]}
    pairs = load([record], rlhf_type="dpo").train
    assert [decoded(pair.documents()[1]) for pair in pairs] == [turns(f"Deed.\n\n{x}", "No.") for x in "ab"]


@pytest.mark.parametrize("side", ["left", "middle", "split"])
def test_a_cut_takes_the_same_from_both_and_nothing_from_a_reply(load, side):
    record = {"prompt": "".join(map(str, range(60))), "chosen": "Yes.", "rejected": "No, not at all."}
    data = load([record], rlhf_type="dpo", max_length=70, truncation_strategy=side)
    chosen, rejected = data.train[0].documents()
    assert decoded(chosen).replace("Yes.", "No, not at all.") == decoded(rejected)
    assert (len(rejected), trained(rejected), data.train.lengths.tolist()) == (70, ["No, not at all." + END], [70])


def test_a_pair_is_deleted_whole_by_its_longer_row(load):
    data = load([PLAIN, PLAIN | {"rejected": "No. " * 9}], rlhf_type="dpo", max_length=40, truncation_strategy="delete")
    assert [len(pair.documents()) for pair in data.train] == [2]


@pytest.mark.parametrize(
    ("kind", "record", "message"),
    [
        ("dpo", PLAIN | {"rejected": "Yes."}, "the same reply"),
        ("dpo", PLAIN | {"rejected": "Yes.<|im_end|>"}, "the same tokens"),
        ("dpo", PLAIN | {"rejected": ""}, "an empty `rejected`"),
        ("dpo", PLAIN | {"chosen": " "}, "an empty `chosen`"),
        ("dpo", {"chosen": [USER, GOOD], "rejected": [USER, BAD | {"content": ""}]}, "an empty reply"),
        ("dpo", {"chosen": [USER, GOOD], "rejected": [USER | {"content": "Other."}, BAD]}, "different prompts"),
        ("dpo", {"chosen": "Yes.", "rejected": "No."}, "two replies and no prompt"),
        ("dpo", {"prompt": "Ask.", "chosen": "Yes."}, "and no `rejected`"),
        ("dpo", PLAIN | {"loss_weight": 0.5}, "only `sft` obeys"),
        ("dpo", chat("a", "b") | {"label": True}, "--rlhf_type kto"),
        ("dpo", IDS | {"loss_weight": 2}, "only `sft` obeys"),
        ("dpo", IDS | {"loss_mask": [0, 1]}, "a mask that is not read"),
        ("dpo", PLAIN | {"abstract": "Deed."}, "`abstract` .* beside its two replies"),
        ("kto", PLAIN | {"label": False}, "take no label"),
        ("dpo", chat("a", "b"), "use `longspan sft`"),
        ("kto", chat("a", "b"), "no `label`"),
        ("kto", chat("a", "b") | {"label": 0.5}, "true or false"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_pair_gets_file_line_and_cause(load, kind, record, message):
    with pytest.raises(Refused, match=f"rows.jsonl line 2 has .*{message}"):
        load([PLAIN, record], rlhf_type=kind)


def test_kto_needs_both_verdicts_and_gives_each_prompt_another_reply(load):
    records = [chat("a", "Same.", f"Ask {x}.", f"Reply {x}.") | {"label": "true"} for x in range(4)]
    with pytest.raises(Refused, match=r"All 4 training rows have the label true, from .*rows.jsonl line 1"):
        load(records, rlhf_type="kto")
    rows = list(load([*records[:3], records[3] | {"label": False}], rlhf_type="kto").train)
    assert sorted(trained(row.mismatched) for row in rows) == [trained(row) for row in rows]
    for number, row in enumerate(rows):
        assert f"Ask {number}." in decoded(row.mismatched) and trained(row.mismatched) != trained(row)
