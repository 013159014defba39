"""The same example in every supported layout, and `--columns` for other layouts."""

import json

import pytest

from longspan import Refused
from longspan.dataset.reading.messages import read_conversation
from tests.dataset.helpers import END, LEASE, decoded, trained, turns
from tests.helpers import chat

ASKED, ANSWER = "How long is the notice?", "90 days."
PROMPT = f"{LEASE}\n\n{ASKED}"
USER, REPLY = chat(PROMPT, ANSWER)["messages"]


@pytest.mark.parametrize(
    "record",
    [
        {"Messages": [{"Role": "User", "Content": PROMPT}, {"role": "assistant", "content": [ANSWER]}]},
        {"messages": json.dumps([USER, REPLY])},
        {"messages": str([USER, REPLY])},
        {"conversations": [{"from": "human", "value": PROMPT}, {"from": "gpt", "value": ANSWER}]},
        {"conversation": [{"human": PROMPT, "assistant": ANSWER}]},
        {"context": LEASE, "question": ASKED, "answer": ANSWER},
        {" Context": LEASE, "QUESTION": ASKED, "Answer ": ANSWER},
        {"input": LEASE, "question": ASKED, "answer": ANSWER},
        {"context": LEASE, "input": ASKED, "answers": [ANSWER, "ninety days"], "length": 31},
        {"context": LEASE, "question": ASKED, "answers": {"text": [ANSWER], "answer_start": [5]}},
        {"context": LEASE, "instruction": ASKED, "response": ANSWER},
        {"documents": [LEASE[:9], LEASE[9:]], "query": ASKED, "response": ANSWER},
        {"documents": json.dumps([LEASE[:9], LEASE[9:]]), "question": ASKED, "response": ANSWER},
        {"prompt": [USER], "answers": [ANSWER, "ninety days"]},
        {"query": PROMPT, "response": ANSWER, "history": []},
        {"prompt": PROMPT, "completion": ANSWER},
        {"prompt": [USER], "completion": [REPLY]},
        {"prompt": [USER], "completion": ANSWER},
        {"input": PROMPT, "output": ANSWER},
        {"instruction": PROMPT, "input": "", "output": ANSWER, "text": f"### Task\n{PROMPT}\n### Reply\n{ANSWER}"},
        {"context": LEASE, "input": ASKED, "answers": f"['{ANSWER}'\n \"it's ninety days\"]"},
        {"messages": [USER, REPLY], "problem": PROMPT, "solution": ANSWER, "id": 1, "ID": 2},
        {"text": PROMPT, "summary": ANSWER},
        {"article": PROMPT, "highlights": ANSWER},
    ],
    ids=lambda record: "+".join(record),
)
def test_the_whole_document_is_in_the_prompt_and_only_the_answer_is_trained(load, record):
    (row,) = load([record]).train
    joined = PROMPT.replace(LEASE[:9], f"{LEASE[:9]}\n\n") if "documents" in record else PROMPT
    assert (decoded(row), trained(row)) == (turns(joined, ANSWER), [ANSWER + END])


def test_history_is_trained_and_a_prompts_own_replies_are_not(load):
    earlier = chat(LEASE, "Read.", ASKED)["messages"]
    records = [
        {"history": [[LEASE, "Read."]], "query": ASKED, "response": ANSWER},
        {"prompt": earlier, "completion": [REPLY]},
    ]
    with_history, with_prompt = load(records).train
    assert decoded(with_history) == decoded(with_prompt) == turns(LEASE, "Read.", ASKED, ANSWER)
    assert (trained(with_history), trained(with_prompt)) == (["Read." + END, ANSWER + END], [ANSWER + END])


def test_an_answer_that_is_no_string_is_trained_as_it_was_written(load):
    answers = ["4.50", "0", "1e3", "false", "12345678901234567890"]
    rows = load("".join(f'{{"question": "a", "answer": {x}}}\n' for x in answers).encode()).train
    assert [trained(row) for row in rows] == [[answer + END] for answer in answers]


def test_what_is_left_unused_is_reported(load):
    data = load([{"Title": "Lease", "question": "a", "answers": ["b", "c"]}] * 2)
    for part in ("not trained on: Title", "several `answers`"):
        assert part in " ".join(data.notices)
    assert data.found.tally.layouts == {"question + answers": 2}


@pytest.mark.parametrize(
    "record",
    [
        {"context": LEASE, "article": "More.", "question": ASKED, "answer": ANSWER},
        {"context": LEASE, "input": "More.", "question": ASKED, "answer": ANSWER},
        {"context": LEASE, "question": ASKED, "answer": ANSWER, "solution": "See clause 3."},
        {"messages": [USER, REPLY], "context": "More."},
    ],
    ids=lambda record: "+".join(record),
)
def test_an_ambiguous_row_is_refused_with_columns_that_work(load, record):
    with pytest.raises(Refused, match=r"line 1 .*--columns") as refusal:
        load([record])
    (row,) = load([record], columns=str(refusal.value).split("--columns '")[1].split("'")[0]).train
    assert LEASE in decoded(row)
    assert trained(row) == [ANSWER + END]


@pytest.mark.parametrize(
    "record",
    [
        {"Vertrag": LEASE, "Frage": ASKED, "Antwort": ANSWER},
        {"body": LEASE, "question": ASKED, "gold": ANSWER},
        {"body": LEASE, "summary": ANSWER},
    ],
    ids=lambda record: "+".join(record),
)
def test_unknown_columns_are_shown_and_no_role_is_guessed(load, record):
    with pytest.raises(Refused, match=r"""line 1 has no known layout.*--columns '{"KEY": "ROLE"}'""") as refusal:
        load([record])
    for key, value in record.items():
        assert f'`{key}` ("{value[:8]}' in str(refusal.value)


@pytest.mark.parametrize(
    ("columns", "prompt"),
    [
        ({"Body": "context", "title": "context", "q": "question", "a": "answer"}, f"{LEASE}\n\nT\n\n{ASKED}"),
        ({"query": "# {Title}\n{body}\nQ: {q}", "a": "response"}, f"# T\n{LEASE}\nQ: {ASKED}"),
        ({"body": "text", "a": "summary", "q": "_"}, LEASE),
    ],
)
def test_columns_rename_join_fill_and_drop(load, columns, prompt):
    (row,) = load([{"title": "T", "body": LEASE, "q": ASKED, "a": ANSWER}], columns=columns).train
    assert decoded(row) == turns(prompt, ANSWER)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"titel": "context"}, "Did you mean `title`"),
        ({"context": "title"}, "Map each column's name to its role"),
        ({"title": "question"}, "has its own `question`"),
        ({"context": "{title} {absent}"}, "has no `absent`"),
    ],
)
def test_columns_that_cannot_be_meant_are_refused(load, columns, message):
    with pytest.raises(Refused, match=message):
        load([{"title": "T", "question": ASKED, "answer": ANSWER}], columns=columns)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "completion": "b", "rejected": "c"}, "`rejected`"),
        ({"messages": [USER, REPLY], "choices": ["x", "y"]}, "`choices`"),
        ({"context": "a", "question": "b", "answer": None}, "no `answer`"),
        ({"context": "a", "question": "b", "answers": {"text": []}}, "no answer"),
        ({"role": "user", "content": "a"}, "one message"),
        ({"question": ["a", "b"], "answer": "c"}, "several `question` and one answer"),
        ({"question": "a", "answers": "{'text': ['x', ...]}"}, "not a readable list"),
        ({"messages": '[{"role": "assistant", "content": "\\ud83d"}]'}, "not a list of objects"),
        ({"input": "a", "output": {"text": "b", "label": "c"}}, "no text in `output`"),
        ({"messages": [USER | {"context": "More."}, REPLY]}, "`context` in a message"),
        ({"messages": [USER, REPLY | {"tool_calls": [{"name": "f", "kwargs": {"a": 1}}]}]}, "no `arguments`"),
        ({"text": "a", "Text": "b"}, "both `text` and `Text`"),
    ],
    ids=str,
)
def test_rows_that_would_train_on_something_else_are_refused(load, record, message):
    with pytest.raises(Refused, match=message):
        load([record])


def test_a_document_that_ends_with_its_answer_is_no_copy_of_the_row(load):
    (row,) = load([{"text": f"{LEASE * 9} {ASKED} {ANSWER}", "question": ASKED, "answer": ANSWER}]).train
    assert LEASE in decoded(row)


def test_empty_rows_are_counted(load):
    data = load([{"text": ""}, {"text": "a"}, {"text": None}])
    assert (len(data.train), data.notices[0][:34]) == (1, "An empty row is left out (2 rows, ")


@pytest.mark.parametrize(
    ("record", "columns", "note"),
    [
        ({"text": ["a", "b"]}, None, "joined into one text"),
        ({"messages": [USER, REPLY | {"rating": 5}]}, None, "A message has the key `rating`"),
    ],
    ids=str,
)
def test_a_row_that_may_not_be_meant_so_gets_a_note(load, record, columns, note):
    (notice,) = load([record], columns=columns).notices
    assert note in notice


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "a", "input": "", "output": "b", "text": ""},
        {"input_ids": [5, 5, 5], "labels": [-100, 5, 5]},
        {"context": "a", "text": "", "question": "b", "answer": "c"},
    ],
    ids=str,
)
def test_a_usual_row_gets_none(load, record):
    assert not load([record]).notices


@pytest.mark.parametrize("mask", [{"masked": True}, {"training": False}, {"loss_mask": 0}])
def test_other_tools_ways_to_mask_a_reply(load, mask):
    (row,) = load(
        [{"messages": [USER, REPLY | mask, USER, {"role": "assistant", "content": "b", "masked": False}]}]
    ).train
    assert trained(row) == ["b" + END]


def test_a_renamed_list_of_answers_is_still_a_list(load):
    (row,) = load([{"question": "a", "answers": "['b', 'c']"}], columns={"answers": "answer"}).train
    assert trained(row) == ["b" + END]


def test_text_that_begins_with_bos_gets_no_second_and_no_cut_takes_it(load):
    (row,) = load([{"text": "<s>abcdef"}], max_length=5, truncation_strategy="left").train
    assert decoded(row) == "<s>def" + END
    assert decoded(load([{"text": "<s>a"}]).train[0]) == "<s>a" + END


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
def test_a_calls_arguments_under_their_usual_keys(key):
    reply = {"role": "assistant", "tool_calls": [{"name": "f", "id": "1", key: {"city": "Paris"}}]}
    (call,) = read_conversation([USER, reply], None, None).messages[1]["tool_calls"]
    assert call["function"]["arguments"] == {"city": "Paris"}
